"""Cuts a matrix product into tiles for gate/multiply.c."""

import math
from typing import NamedTuple

_LINE = 16  # floats in a cache line
_SHORTEST = 32  # of the sides that are cut for the threads' sake
_LEAST_SHARE = 1 << 17  # multiplications that are worth a thread
_BUSY = 0.85  # the share of the threads' time


class Sizes(NamedTuple):
    items: int
    rows: int
    columns: int
    depth: int


class Tiling(NamedTuple):
    tile: Sizes
    workers: int
    panel: int  # floats that hold any face of the tile


def tiling(sizes: Sizes, is_summed: bool, threads: int, most: int) -> Tiling:
    """No face of the tile has over `most` elements."""
    sides = _sides(*sizes[1:], most)
    tile = Sizes(1 if is_summed else min(sizes.items, most // _largest_face(*sides)), *sides)

    whole = sizes._replace(items=1) if is_summed else sizes
    threads = max(min(threads, math.prod(sizes) // _LEAST_SHARE), 1)
    while (count := _count(whole, tile)) < _BUSY * threads * math.ceil(count / threads):
        if tile.items > 1:
            tile = tile._replace(items=_halved(tile.items))
        elif tile.columns >= max(tile.rows, 2 * _SHORTEST):
            tile = tile._replace(columns=_halved(tile.columns))
        elif tile.rows >= 2 * _SHORTEST:
            tile = tile._replace(rows=_halved(tile.rows))
        else:
            break
    return Tiling(tile, min(threads, count), _in_lines(tile.items * _largest_face(*tile[1:])))


def _sides(rows: int, columns: int, depth: int, most: int) -> tuple[int, int, int]:
    """A cube has the most arithmetic for its faces. A thin product waits for memory instead, and so gets long runs."""
    side = math.isqrt(most)
    thin = side // 2
    if min(rows, columns, depth) > thin:
        return _cut(rows, side), _cut(columns, side), _cut(depth, side)
    if depth > thin:
        depth = _cut(depth, most // thin)
        return _cut(rows, most // depth), _cut(columns, most // depth), depth
    columns = _cut(columns, most // thin)
    return _cut(rows, most // max(columns, depth)), columns, depth


def _cut(size: int, longest: int) -> int:
    """The length of the fewest equal parts, in whole cache lines if that fits."""
    length = -(-size // -(-size // longest))
    return length if length == size or _in_lines(length) > longest else _in_lines(length)


def _largest_face(rows: int, columns: int, depth: int) -> int:
    return max(rows * columns, rows * depth, depth * columns)


def _halved(side: int) -> int:
    half = -(-side // 2)
    return _in_lines(half) if half > _SHORTEST else half


def _in_lines(floats: int) -> int:
    return -(-floats // _LINE) * _LINE


def _count(sizes: Sizes, tile: Sizes) -> int:
    return math.prod(-(-size // side) for size, side in zip(sizes[:3], tile, strict=False))
