"""Trains word vectors on the docstrings of Python's standard library, with dense and with sparse gradients.

The model is skip-gram with negative sampling. As in fastText, a word's vector is the mean of rows for the word and
for its character n-grams, which are hashed into a large table.
"""

import argparse
import functools
import itertools
import re
import statistics
import sysconfig
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

import goptim

WIDTH = 64
WINDOW = 3
NEGATIVES = 5
BATCH = 1024
LEARNING_RATE = 0.02

_RAREST = 3  # occurrences
_PIECES = 16  # rows for one word, at most
_PADDING = 0
_PAGE = 256  # words
_PAGES_PER_HELD_OUT = 10
_HELD_OUT_BATCHES = 16


class Contestant(NamedTuple):
    name: str
    sparse: bool
    optimizer: Callable[..., torch.optim.Optimizer]


CONTESTANTS = (
    Contestant("torch Adam, dense and fused", False, functools.partial(torch.optim.Adam, fused=True)),
    Contestant("torch SparseAdam", True, torch.optim.SparseAdam),
    Contestant("goptim SparseAdam", True, goptim.SparseAdam),
)


class Corpus(NamedTuple):
    vocabulary: list[str]
    training: Tensor  # pages of word numbers
    held_out: Tensor
    noise: Tensor  # how often each word is drawn as a negative


def read_words() -> list[str]:
    library = Path(sysconfig.get_path("stdlib"))
    files = sorted([*library.glob("*.py"), *library.glob("*/*.py")])
    sources = (file.read_text("utf-8", "ignore") for file in files if file.parent.name not in ("test", "site-packages"))
    docstrings = (docstring for source in sources for docstring in source.split('"""')[1::2])
    # A repeated paragraph would leak into the held-out text.
    paragraphs = dict.fromkeys(" ".join(p.split()) for text in docstrings for p in text.split("\n\n") if ">>>" not in p)
    return re.findall(r"[a-z]{2,}", " ".join(paragraphs).lower())


def load_corpus() -> Corpus:
    words = read_words()
    counts = {word: count for word, count in Counter(words).most_common() if count >= _RAREST}
    numbers = {word: number for number, word in enumerate(counts)}
    text = torch.tensor([numbers[word] for word in words if word in numbers])
    pages = text[: len(text) // _PAGE * _PAGE].view(-1, _PAGE)
    held_out = torch.arange(len(pages)) % _PAGES_PER_HELD_OUT == 0
    training = pages[~held_out]
    noise = training.flatten().bincount(minlength=len(counts)) ** 0.75
    return Corpus(list(counts), training, pages[held_out], noise)


def batches(pages: Tensor, noise: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Words, each with one neighbour followed by NEGATIVES random words, without end. Every call gives the same."""
    generator, windows = torch.Generator().manual_seed(0), pages.unfold(1, 2 * WINDOW + 1, 1)
    while True:
        page, start = (torch.randint(size, (BATCH,), generator=generator) for size in windows.shape[:2])
        place = torch.randint(2 * WINDOW, (BATCH,), generator=generator)
        neighbours = windows[page, start, place + (place >= WINDOW)]
        negatives = torch.multinomial(noise, BATCH * NEGATIVES, replacement=True, generator=generator)
        yield windows[page, start, WINDOW], torch.column_stack([neighbours, negatives.view(BATCH, NEGATIVES)])


def rows_of(word: str, rows: int) -> list[int]:
    marked = f"<{word}>"
    grams = [marked[start : start + n] for n in (4, 5) for start in range(len(marked) - n + 1)]
    hashed = [1 + zlib.crc32(piece.encode()) % (rows - 1) for piece in dict.fromkeys([marked, *grams])]
    return (hashed + [_PADDING] * _PIECES)[:_PIECES]


class SkipGram(nn.Module):
    def __init__(self, vocabulary: list[str], rows: int, sparse: bool) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.rows_of_word = torch.tensor([rows_of(word, rows) for word in vocabulary])
        self.pieces = nn.EmbeddingBag(rows, WIDTH, padding_idx=_PADDING, sparse=sparse)
        self.contexts = nn.Embedding(len(vocabulary), WIDTH, sparse=sparse)
        nn.init.uniform_(self.pieces.weight, -1 / WIDTH, 1 / WIDTH)
        nn.init.zeros_(self.contexts.weight)

    def forward(self, words: Tensor, candidates: Tensor) -> Tensor:
        """The loss of telling the first candidate, which is a neighbour, from the others."""
        vectors = self.pieces(self.rows_of_word[words])
        scores = (self.contexts(candidates) * vectors.unsqueeze(1)).sum(dim=2)
        return (functional.softplus(-scores[:, 0]) + functional.softplus(scores[:, 1:]).sum(dim=1)).mean()


@torch.no_grad()
def held_out_loss(model: SkipGram, corpus: Corpus) -> float:
    held_out = itertools.islice(batches(corpus.held_out, corpus.noise), _HELD_OUT_BATCHES)
    return statistics.fmean(float(model(*batch)) for batch in held_out)


def train(model: SkipGram, optimizer: torch.optim.Optimizer, corpus: Corpus, steps: int) -> float:
    """Returns the median seconds of a whole iteration: forward, backward and step."""
    seconds = []
    for batch in itertools.islice(batches(corpus.training, corpus.noise), steps):
        start = time.perf_counter()
        optimizer.zero_grad()
        model(*batch).backward()
        optimizer.step()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300, help="iterations for each optimizer")
    parser.add_argument("--rows", type=int, default=500_000, help="of the table that the n-grams are hashed into")
    arguments = parser.parse_args()
    if arguments.steps < 1 or arguments.rows < 2:
        parser.error("--steps must be at least 1, and --rows at least 2")

    corpus = load_corpus()
    print(f"{corpus.training.numel():,} words to train on, {len(corpus.vocabulary):,} distinct ones")
    print(f"A table of {arguments.rows:,} x {WIDTH}, {arguments.steps} steps, {torch.get_num_threads()} threads\n")
    print(f"{'':30}{'held-out loss':>15}{'ms per iteration':>18}")
    print(f"{'untrained':30}{held_out_loss(SkipGram(corpus.vocabulary, arguments.rows, False), corpus):15.4f}")
    for name, sparse, optimizer in CONTESTANTS:
        model = SkipGram(corpus.vocabulary, arguments.rows, sparse)
        seconds = train(model, optimizer(model.parameters(), lr=LEARNING_RATE), corpus, arguments.steps)
        print(f"{name:30}{held_out_loss(model, corpus):15.4f}{1e3 * seconds:18.1f}", flush=True)


if __name__ == "__main__":
    main()
