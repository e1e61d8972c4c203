"""Fine-tunes distilgpt2 in fp32 and in the smallest modes, and prints each one's held-out loss and peak memory.

It needs `pip install transformers accelerate`, and downloads the model (350 MB) on its first run.
"""

import argparse
import functools
from collections.abc import Callable, Sequence

import torch
from finetune_distilgpt2 import MODEL, passages
from modes import BASELINE, Mode
from torch import Tensor, bfloat16, int8
from transformers import AutoModelForCausalLM

from goptim._bench import memory
from goptim._cli.process import in_new_process

LEARNING_RATE = 1e-4
BATCH_SIZE = 2
_MEMORY_STEPS = 2  # the state exists from the second on
_INT8 = {"state_dtype": int8}
MODES = {
    BASELINE: Mode("fp32"),
    "stochastic": Mode("bf16, int8 moments, stochastic", bfloat16, _INT8),
    "compensated": Mode("bf16, int8 moments, compensated", bfloat16, _INT8 | {"rounding": "compensated"}),
    "in-backward": Mode("bf16, int8 moments, stochastic, step_in_backward", bfloat16, _INT8, in_backward=True),
}

Loss = Callable[[torch.nn.Module, Tensor], Tensor]


def plain_loss(model: torch.nn.Module, tokens: Tensor) -> Tensor:
    loss: Tensor = model(tokens, labels=tokens, use_cache=False).loss
    return loss


def loss_in_fp32(model: torch.nn.Module, tokens: Tensor) -> Tensor:
    """Many CPUs multiply bf16 matrices slowly. Gradients still reach the weights, in the weights' dtype."""
    wide = {name: param.float() for name, param in model.named_parameters()}
    loss: Tensor = torch.func.functional_call(model, wide, (tokens,), {"labels": tokens, "use_cache": False}).loss
    return loss


def load(source: str, mode: Mode) -> torch.nn.Module:
    model: torch.nn.Module = AutoModelForCausalLM.from_pretrained(source, dtype=mode.dtype)
    return model


@torch.no_grad()
def held_out_loss(model: torch.nn.Module, held_out: Tensor) -> float:
    model.eval()
    return sum(float(loss_in_fp32(model, batch)) * len(batch) for batch in held_out.split(8)) / len(held_out)


def finetune(mode: Mode, model: torch.nn.Module, batches: Sequence[Tensor], loss: Loss) -> float:
    """Returns the bytes per parameter of the weights, and of the gradients and state that a backward pass leaves."""
    optimizer, params = mode.optimizer(model, seed=0), list(model.parameters())
    torch.manual_seed(0)  # every mode drops out the same units
    model.train()
    for step, batch in enumerate(batches):
        optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - step / len(batches))
        loss(model, batch).backward()
        if not mode.in_backward:
            optimizer.step()
    if any(optimizer.state[param]["step"] != len(batches) for param in params):
        raise RuntimeError(f"{mode.label} did not step every parameter once for each batch")
    grads = [param.grad for param in params if param.grad is not None]
    state = [tensor for state in optimizer.state.values() for tensor in state.values()]
    return sum(tensor.nbytes for tensor in (*params, *grads, *state)) / sum(param.numel() for param in params)


def peak_megabytes(source: str, mode: Mode, batch: list[list[int]]) -> float:
    """How far a few steps, wholly in the mode's dtype, raise resident memory. It counts the weights."""
    model = load(source, mode)
    for param in model.parameters():
        param.data = param.data.clone()  # they may be mapped from the file, and not yet resident
    before = memory.resident_bytes() - sum(param.nbytes for param in model.parameters())
    peak = memory.peak_bytes(lambda: finetune(mode, model, [torch.tensor(batch)] * _MEMORY_STEPS, plain_loss))
    return (peak - before) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200, help="optimizer steps (default: %(default)s)")
    parser.add_argument("--held-out", type=int, default=64, help="passages to hold out (default: %(default)s)")
    parser.add_argument("--model", default=MODEL, help="another model with GPT-2's vocabulary")
    parser.add_argument("--memory", action="store_true", help="also measure peak memory (Linux; slow without bf16)")
    options = parser.parse_args()

    torch.manual_seed(0)
    tokens = torch.stack([passage["input_ids"] for passage in passages()])
    held_out, batches = tokens[: options.held_out], tokens[options.held_out :].split(BATCH_SIZE)
    if not 0 < options.steps <= len(batches) or options.held_out < 1:
        parser.error(f"hold out at least one passage, and take from 1 to {len(batches)} steps")
    if options.memory and not memory.MEASURABLE:
        parser.error("memory is measured only on Linux")

    print(f"held-out loss before: {held_out_loss(load(options.model, MODES[BASELINE]), held_out):.4f}", flush=True)
    losses = {}
    for name, mode in MODES.items():
        model = load(options.model, mode)
        size = finetune(mode, model, batches[: options.steps], loss_in_fp32)
        losses[name] = held_out_loss(model, held_out)
        gap = losses[name] / losses[BASELINE] - 1
        line = f"{mode.label}: held-out loss {losses[name]:.4f} ({gap:+.2%}), {size:.2f} bytes per parameter"
        if options.memory:
            peak = in_new_process(functools.partial(peak_megabytes, options.model, mode, batches[0].tolist()))
            line += f", peak {peak:.0f} MB"
        print(line, flush=True)


if __name__ == "__main__":
    main()
