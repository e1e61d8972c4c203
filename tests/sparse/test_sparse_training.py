"""Whole runs on sparse gradients: across ranks, in a mapped file, and the word-vector example."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from tables import lookups, table, train
from torch import nn
from torch.distributed.tensor import DeviceMesh, DTensor, Replicate
from torch.nn.parallel import DistributedDataParallel

import goptim
from support import assert_close, assert_same, native, through_disk
from workers import Workers

two_ranks = Workers(2)


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.EmbeddingBag(50, 8, sparse=True), nn.Linear(8, 1))


def fit(model, optimizer, steps, share=slice(None)):
    for step in steps:
        bags = torch.randint(50, (8, 3), generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        (model(bags[share]) - 1).square().mean().backward()
        optimizer.step()


@pytest.mark.integration
@two_ranks
def test_ddp_trains_as_one_process_does_and_resumes():
    def start(model):
        return model, goptim.AdamW(model.parameters(), lr=0.05, lazy=True, max_grad_norm=0.5)

    share = slice(dist.get_rank(), None, 2)
    alone, unbroken, resumed = start(network(0)), *(start(DistributedDataParallel(network(seed))) for seed in (0, 1))
    with native():
        fit(*alone, range(6))
        fit(*unbroken, range(3), share)
        for saved, loaded in zip(unbroken, resumed, strict=True):
            loaded.load_state_dict(through_disk(saved.state_dict()))
        fit(*unbroken, range(3, 6), share)
        fit(*resumed, range(3, 6), share)
    assert unbroken[0].module[0].weight.grad.is_sparse
    assert_same(resumed[0].state_dict(), unbroken[0].state_dict())
    for weight, wanted in zip(unbroken[0].parameters(), alone[0].parameters(), strict=True):
        assert_close(weight, wanted)
        on_ranks = [torch.empty_like(weight) for _ in range(2)]
        dist.all_gather(on_ranks, weight.detach())
        assert_same(*on_ranks)


@pytest.mark.skipif(sys.platform == "win32", reason="torch.from_file does not map files on Windows")
def test_a_table_in_a_mapped_file_trains_and_resumes(tmp_path, kernel):
    path = tmp_path / "table.bin"
    path.write_bytes(bytes(table().detach().untyped_storage()))

    def start():
        return goptim.SparseAdam([nn.Parameter(torch.from_file(str(path), shared=True, size=200).view(40, 5))], lr=0.1)

    checkpoint = through_disk(train(start(), 3).state_dict())
    resumed = start()
    resumed.load_state_dict(checkpoint)
    train(resumed, 3, first=3)

    in_memory = table()
    train(goptim.SparseAdam([in_memory], lr=0.1), 6)
    assert path.read_bytes() == bytes(in_memory.detach().untyped_storage())


def test_the_word_vectors_learn_alike_under_all_three_optimizers(monkeypatch, capsys, kernel):
    monkeypatch.setattr(sys, "argv", ["word_vectors", "--steps", "12", "--rows", "2000"])
    runpy.run_path(Path(__file__).parents[2] / "examples" / "word_vectors.py", run_name="__main__")
    losses = re.findall(r"^\D+ (\d\.\d{4})", capsys.readouterr().out, re.MULTILINE)
    untrained, dense, torchs, ours = map(float, losses)
    assert max(dense, ours) < 0.9 * untrained
    assert ours == pytest.approx(torchs, abs=1e-3)


@pytest.mark.integration
@two_ranks
def test_a_dtensor_with_a_sparse_gradient_is_refused():
    mesh = DeviceMesh.from_group(dist.group.WORLD, "cpu")
    weight = nn.Parameter(DTensor.from_local(table().detach(), mesh, [Replicate()]))
    weight.grad = lookups(weight.shape, 0)
    optimizer = goptim.AdamW([weight], lazy=True)
    with pytest.raises(RuntimeError, match="parameter 0: a DTensor cannot step with a sparse gradient"):
        optimizer.step()
    assert torch.equal(weight.to_local(), table())
    assert not optimizer.state
