"""Ordinary training programs, which know nothing of goptim: `python train.py NAME ITERATIONS [options]`.

After each iteration a program writes a line and waits for one, so that several can take turns.
"""

import argparse
import functools
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

_SAMPLED_WEIGHTS = 1000  # of each tensor


class Pace:
    def __init__(self) -> None:
        self._reports = os.fdopen(os.dup(1), "w", buffering=1)
        os.dup2(2, 1)  # frameworks print
        self._start = 0.0
        self._params: list[Tensor] = []
        self._first_weights = torch.empty(0)

    def begin(self, params: Iterable[Tensor] = ()) -> None:
        self._params = [param for param in params if param.requires_grad]
        self._first_weights = self._weights()
        self.lap()

    def lap(self) -> None:
        print(time.perf_counter() - self._start, file=self._reports)
        if not sys.stdin.readline():
            os._exit(1)  # the benchmark has gone
        self._start = time.perf_counter()

    def end(self) -> None:
        """Reports how far a sample of the weights has moved."""
        print(json.dumps((self._weights() - self._first_weights).tolist()), file=self._reports)

    def _weights(self) -> Tensor:
        samples = [param.detach().flatten()[:: param.numel() // _SAMPLED_WEIGHTS + 1] for param in self._params]
        return torch.cat([torch.empty(0), *samples])


Program = Callable[[argparse.Namespace, Pace], None]


def _distilgpt2(shrink: int) -> Any:
    """Its shapes, with random weights."""
    import transformers

    config = transformers.GPT2Config(n_layer=-(-6 // shrink), vocab_size=50257 // shrink + 1)
    return transformers.GPT2LMHeadModel(config)


def language_model(options: argparse.Namespace, pace: Pace, *, fused: bool | None, varying: bool = False) -> None:
    _train_language_model(_distilgpt2(options.shrink), options, pace, fused=fused, varying=varying)


def _train_language_model(
    model: Any, options: argparse.Namespace, pace: Pace, *, fused: bool | None, varying: bool = False
) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=fused)
    pace.begin(model.parameters())
    for _ in range(options.iterations):
        length = int(torch.randint(32, 257, ())) if varying else 128
        tokens = torch.randint(model.config.vocab_size, (1, length))
        model(tokens, labels=tokens).loss.backward()
        if not options.floor:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        optimizer.zero_grad()
        pace.lap()


def lora(options: argparse.Namespace, pace: Pace) -> None:
    import peft

    adapters = peft.LoraConfig(r=8, target_modules="all-linear", fan_in_fan_out=True, task_type="CAUSAL_LM")
    _run_trainer(peft.get_peft_model(_distilgpt2(options.shrink), adapters), options, pace)


def t5(options: argparse.Namespace, pace: Pace) -> None:
    """The configuration's defaults are t5-small's shapes."""
    import transformers

    sizes = {"num_layers": -(-6 // options.shrink), "vocab_size": -(-32128 // options.shrink)}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0))
    _run_trainer(model, options, pace, optim="adafactor")


def _run_trainer(model: Any, options: argparse.Namespace, pace: Pace, **more: str) -> None:
    import transformers

    class Pacing(transformers.TrainerCallback):  # type: ignore[misc]
        def on_train_begin(self, *_: object, **__: object) -> None:
            pace.begin(model.parameters())

        def on_step_end(self, *_: object, **__: object) -> None:
            pace.lap()

    rows = torch.randint(model.config.vocab_size, (options.iterations, 128))
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=1,
            max_steps=options.iterations,
            save_strategy="no",
            report_to="none",
            use_cpu=True,
            disable_tqdm=True,
            **more,
        )
        data = [{"input_ids": row, "labels": row} for row in rows]
        transformers.Trainer(model, arguments, train_dataset=data, callbacks=[Pacing()]).train()


def image_model(options: argparse.Namespace, pace: Pace, *, name: str, **recipe: Any) -> None:
    import timm.optim

    model = timm.create_model(name if options.shrink == 1 else "test_resnet")
    optimizer = timm.optim.create_optimizer_v2(model, **recipe)
    pace.begin(model.parameters())
    for _ in range(options.iterations):
        images, labels = torch.randn(8, 3, 96, 96), torch.randint(1000, (8,))
        nn.functional.cross_entropy(model(images), labels, label_smoothing=0.1).backward()
        if not options.floor:
            optimizer.step()
        optimizer.zero_grad()
        pace.lap()


def smollm2(options: argparse.Namespace, pace: Pace) -> None:
    """SmolLM2-135M's shapes and dtype, with random weights, clipped and stepped as Trainer does."""
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=-(-49152 // options.shrink),
        num_hidden_layers=-(-30 // options.shrink),
        hidden_size=576,
        intermediate_size=1536,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=_dtype(options, torch.bfloat16))
    _train_language_model(model, options, pace, fused=True)


def narrow_image_model(options: argparse.Namespace, pace: Pace, *, autocast: bool) -> None:
    """ResNet-18 under autocast, or else a ViT whose weights are fp16."""
    import timm

    name, shape = ("resnet18", (8, 3, 96, 96)) if autocast else ("vit_small_patch16_224", (2, 3, 224, 224))
    if options.shrink > 1:
        name, shape = "test_resnet" if autocast else "test_vit", (2, 3, 160, 160)
    dtype = torch.float32 if autocast else _dtype(options, torch.float16)
    model = timm.create_model(name).to(dtype)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    pace.begin(model.parameters())
    for _ in range(options.iterations):
        images, labels = torch.randn(shape).to(dtype), torch.randint(1000, shape[:1])
        with torch.autocast("cpu", enabled=autocast and not options.float32):
            scores = model(images)
        nn.functional.cross_entropy(scores.float(), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
        pace.lap()


def _dtype(options: argparse.Namespace, narrow: torch.dtype) -> torch.dtype:
    return torch.float32 if options.float32 else narrow


def ppo(options: argparse.Namespace, pace: Pace) -> None:
    """An iteration is one update with the default settings: 320 steps on a rollout of 2,048."""
    import stable_baselines3

    rollout = max(2048 // options.shrink // 64, 1) * 64
    agent = stable_baselines3.PPO("MlpPolicy", "CartPole-v1", n_steps=rollout, seed=0, device="cpu")
    agent.train = lambda: None
    agent.learn(rollout)  # collects it
    del agent.train
    if options.floor:
        agent.policy.optimizer.step = lambda: None
        vars(nn.utils)["clip_grad_norm_"] = lambda *_: None
    first_weights = {name: tensor.clone() for name, tensor in agent.policy.state_dict().items()}
    pace.begin(agent.policy.parameters())
    for _ in range(options.iterations):
        agent.policy.load_state_dict(first_weights)  # those that made the rollout
        agent.train()
        pace.lap()


def word_vectors(options: argparse.Namespace, pace: Pace) -> None:
    """The model of examples/word_vectors.py, on random words."""
    rows, words = 500_000 // options.shrink + 1, 4000
    pieces, contexts = nn.EmbeddingBag(rows, 64, sparse=True), nn.Embedding(words, 64, sparse=True)
    rows_of_word = torch.randint(rows, (words, 16))
    optimizer = torch.optim.SparseAdam([pieces.weight, contexts.weight], lr=0.02)
    signs = torch.tensor([-1.0, 1, 1, 1, 1, 1])  # a neighbour, and five negatives
    pace.begin([pieces.weight, contexts.weight])
    for _ in range(options.iterations):
        batch = (torch.rand(1024, 7) ** 3 * words).long()  # a few words are common
        scores = (contexts(batch[:, 1:]) * pieces(rows_of_word[batch[:, 0]]).unsqueeze(1)).sum(dim=2)
        nn.functional.softplus(signs * scores).sum(dim=1).mean().backward()
        if not options.floor:
            optimizer.step()
        optimizer.zero_grad()
        pace.lap()


def dense_table(options: argparse.Namespace, pace: Pace) -> None:
    """Each epoch of four batches forks two workers anew."""
    rows = 1_000_000 // options.shrink + 1
    table = nn.Embedding(rows, 64)
    optimizer = torch.optim.AdamW(table.parameters(), fused=True)
    data = torch.utils.data.TensorDataset(torch.randint(rows, (4 * 1024, 16)))
    loader = torch.utils.data.DataLoader(data, batch_size=1024, num_workers=2, multiprocessing_context="fork")
    batches = (batch for _ in range(options.iterations) for (batch,) in loader)
    pace.begin(table.parameters())
    for _ in range(options.iterations):
        table(next(batches)).square().mean().backward()
        optimizer.step()
        pace.lap()  # while the gradient is alive
        optimizer.zero_grad()


def recommender(options: argparse.Namespace, pace: Pace) -> None:
    """Matrix factorisation as a first draft has it: plain embeddings, small batches and torch's default Adam."""
    users, items = (nn.Embedding(rows // options.shrink + 1, 64) for rows in (400_000, 100_000))
    optimizer = torch.optim.Adam([users.weight, items.weight])
    pace.begin([users.weight, items.weight])
    for _ in range(options.iterations):
        user, item = (table(torch.randint(table.num_embeddings, (256,))) for table in (users, items))
        nn.functional.mse_loss((user * item).sum(dim=1), torch.rand(256) * 5).backward()
        if not options.floor:
            optimizer.step()
        optimizer.zero_grad()
        pace.lap()


def large_tensor(options: argparse.Namespace, pace: Pace) -> None:
    pace.begin()
    for _ in range(options.iterations):
        torch.ones(37_500_000 // options.shrink).sum()
        pace.lap()


def small_model(options: argparse.Namespace, pace: Pace) -> None:
    layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    model = nn.Sequential(nn.Embedding(4000, 128), layer, nn.Linear(128, 4000))
    optimizer = torch.optim.AdamW(model.parameters())
    pace.begin(model.parameters())
    for _ in range(options.iterations):
        tokens = torch.randint(4000, (2, int(torch.randint(16, 97, ()))))
        nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        pace.lap()


def pinn(options: argparse.Namespace, pace: Pace) -> None:
    """Burgers' equation, with 7,851 weights and 256 points. An iteration is a `step`, which is 20 of LBFGS's."""
    hidden = [layer for inputs in (2, 50, 50, 50) for layer in (nn.Linear(inputs, 50), nn.Tanh())]
    model = nn.Sequential(*hidden, nn.Linear(50, 1))
    x, t = (torch.rand(256, 1) * 2 - 1).requires_grad_(), torch.rand(256, 1).requires_grad_()
    optimizer = torch.optim.LBFGS(model.parameters(), max_eval=100, tolerance_change=0, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimizer.zero_grad()
        u = t * (1 - x * x) * model(torch.cat([x, t], dim=1)) - torch.sin(torch.pi * x)  # it meets the boundaries
        u_x, u_t = torch.autograd.grad(u.sum(), (x, t), create_graph=True)
        (u_xx,) = torch.autograd.grad(u_x.sum(), x, create_graph=True)
        loss: Tensor = (u_t + u * u_x - 0.01 / torch.pi * u_xx).square().mean()
        loss.backward(inputs=list(model.parameters()))
        return loss

    pace.begin()  # any two runs of LBFGS drift apart, so the weights are not compared
    for _ in range(options.iterations):
        optimizer.step(closure)
        pace.lap()


PROGRAMS: dict[str, Program] = {
    "fused": functools.partial(language_model, fused=True),
    "default": functools.partial(language_model, fused=None),
    "lengths": functools.partial(language_model, fused=True, varying=True),
    "lora": lora,
    "t5": t5,
    "timm": functools.partial(image_model, name="resnet50", opt="sgd", lr=1e-4, momentum=0.9, weight_decay=2e-5),
    "lamb": functools.partial(image_model, name="resnet18", opt="lamb", lr=1e-4, weight_decay=0.02),
    "smollm2": smollm2,
    "autocast": functools.partial(narrow_image_model, autocast=True),
    "vit": functools.partial(narrow_image_model, autocast=False),
    "ppo": ppo,
    "pinn": pinn,
    "sparse": word_vectors,
    "workers": dense_table,
    "recommender": recommender,
    "tensor": large_tensor,
    "flat": small_model,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=PROGRAMS)
    parser.add_argument("iterations", type=int)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--shrink", type=int, default=1)
    parser.add_argument("--floor", action="store_true", help="neither clip nor step")
    parser.add_argument("--float32", action="store_true", help="for a program that is otherwise 16-bit")
    options, pace = parser.parse_args(), Pace()
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    PROGRAMS[options.name](options, pace)
    pace.end()


if __name__ == "__main__":
    main()
