"""Causal attention over a paged KV cache, in plain torch."""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_TILE_QUERIES = 256  # A tile has at most this many queries, which bounds the score matrix.
_BATCH_KEYS = 1 << 14  # Tiles are batched up to this many keys, which bounds the copy of them.

Ints = NDArray[np.integer]


@dataclass(frozen=True)
class Tiles:
    """A batch of B tiles. A tile is Q consecutive queries of one request, and their L keys."""

    rows: Tensor  # [B, Q]: each query's row in the step's batch
    blocks: Tensor  # [B, L]: each key's block in the KV cache
    offsets: Tensor  # [B, L]: each key's offset in its block
    distance: Tensor  # [B, 1, Q, L]: a key's position minus the query's
    visible: Tensor  # [B, 1, Q, L]: the causal and sliding-window mask


@dataclass(frozen=True)
class ScoreOptions:
    """The settings with which one layer computes attention scores."""

    scale: float
    soft_cap: float | None = None
    alibi_slopes: Tensor | None = None  # [heads]
    sinks: Tensor | None = None  # [heads]: an extra score in the softmax, with no value


def plan(
    query_starts: Ints, seq_lens: Ints, block_table: Ints, block_size: int, window: int | None
) -> list[Tiles]:
    """Cuts a step into tiles, and batches those of similar size, such as all decoding requests."""
    alike: dict[tuple[int, int], list[tuple[int, ...]]] = defaultdict(list)
    for request, seq_len in enumerate(seq_lens.tolist()):
        begin, end = query_starts[request : request + 2].tolist()
        for row in range(begin, end, _TILE_QUERIES):
            queries = min(_TILE_QUERIES, end - row)
            position = seq_len - (end - row)
            first_key = max(0, position - window + 1) if window else 0
            keys = position + queries - first_key
            alike[queries, keys.bit_length()].append((request, row, position, first_key))

    planned = []
    for (queries, key_bits), tiles in alike.items():
        at_once = max(1, _BATCH_KEYS >> key_bits)
        for i in range(0, len(tiles), at_once):
            requests, rows, positions, first_keys = np.array(tiles[i : i + at_once]).T[:, :, None]
            positions = positions + np.arange(queries)
            keys = first_keys + np.arange((positions[:, -1:] - first_keys).max() + 1)
            distance = (keys[:, None, None, :] - positions[:, None, :, None]).astype(np.int32)
            # A shorter tile is padded with its last key, since an unwritten slot may hold NaN.
            keys = np.minimum(keys, positions[:, -1:])
            arrays = (
                rows + np.arange(queries),
                block_table[requests, keys // block_size].astype(np.int64),
                keys % block_size,
                distance,
                (distance <= 0) & (distance > -(window or math.inf)),
            )
            planned.append(Tiles(*map(torch.from_numpy, arrays)))
    return planned


def store(cache: Tensor, key: Tensor, value: Tensor, slots: Tensor) -> None:
    """Writes to a `[blocks, kv heads, block size, 2 * head size]` cache. Slot -1 is padding."""
    entries = torch.cat([key, value], dim=-1)[: len(slots)]
    if slots.min() < 0:
        entries, slots = entries[slots >= 0], slots[slots >= 0]
    cache[slots // cache.shape[2], :, slots % cache.shape[2]] = entries


def attend(query: Tensor, cache: Tensor, tiles: Tiles, scoring: ScoreOptions, out: Tensor) -> None:
    """Fills the tiles' rows of `out`. Both `out` and `query` are `[tokens, heads, head size]`."""
    q = query[tiles.rows].transpose(1, 2).float()
    k, v = cache[tiles.blocks, :, tiles.offsets].transpose(1, 2).float().chunk(2, dim=-1)
    if scoring.soft_cap or scoring.alibi_slopes is not None or scoring.sinks is not None:
        mixed = _attend_by_scores(q, k, v, tiles, scoring)
    else:
        mixed = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, tiles.visible, scale=scoring.scale, enable_gqa=True
        )
    out[tiles.rows] = mixed.transpose(1, 2).to(out.dtype)


def _attend_by_scores(
    q: Tensor, k: Tensor, v: Tensor, tiles: Tiles, scoring: ScoreOptions
) -> Tensor:
    """Computes attention explicitly, for the features that torch's fused function lacks."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = q @ k.mT * scoring.scale
    if scoring.soft_cap:
        scores = (scores / scoring.soft_cap).tanh() * scoring.soft_cap
    if scoring.alibi_slopes is not None:
        scores += scoring.alibi_slopes[:, None, None] * tiles.distance
    scores.masked_fill_(~tiles.visible, -math.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if scoring.sinks is not None:
        total = total.logaddexp(scoring.sinks.float()[:, None, None])
    return (scores - total).exp() @ v
