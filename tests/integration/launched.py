"""A program for launchers, which knows nothing of goptim. It fails unless something steps in place of torch."""

import os
import sys

import torch
from unedited import STEPS, batch, break_torchs_formulas, loss_of, network


def fit(_=None):
    break_torchs_formulas()
    model = network()
    if torch.distributed.is_initialized():
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(STEPS):
        optimizer.zero_grad()
        loss_of(model, batch(step)).backward()
        optimizer.step()


if __name__ == "__main__":
    if sys.argv[1] == "spawn":
        torch.multiprocessing.spawn(fit)
    else:
        store, rank = f"file://{sys.argv[1]}", int(os.environ["RANK"])
        torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
        fit()
        torch.distributed.destroy_process_group()
