"""Picks states out of a model's layers, for the options `layers` and `lens`.

The engine and `Head.view` both use this. Each row may name other layers, and the work is two tensor
operations for each distinct layer, however many requests there are.
"""

import itertools
import operator
from collections.abc import Mapping

import numpy as np
import torch

from vllm_logits.compute.device import upload
from vllm_logits.compute.segments import Integers, Segments

# This maps a layer's number to its residual stream, `[tokens, H]`.
States = Mapping[int, torch.Tensor]


def residuals(
    states: States, segments: Segments, rows: slice, tokens: torch.Tensor
) -> torch.Tensor:
    """Returns `[N, H]`: the states of each row's `layers`, in its own order, row after row.

    `tokens` has each row's index into the states.
    """
    owners = segments.owners[rows]
    lists = map(operator.attrgetter("layers"), segments.views[owners])
    layers = np.fromiter(itertools.chain.from_iterable(lists), np.int64)
    of_row = np.arange(len(owners)).repeat(segments.options["layers"][owners])
    return _pick(states, layers, of_row, tokens)


def at_layers(states: States, layers: Integers, tokens: torch.Tensor) -> torch.Tensor:
    """Returns `[N, H]`: the state of `tokens[i]` at `layers[i]`, for each i."""
    return _pick(states, layers, np.arange(len(layers)), tokens)


def _pick(states: States, layers: Integers, rows: Integers, tokens: torch.Tensor) -> torch.Tensor:
    """Returns `[N, H]`: the state of `tokens[rows[i]]` at `layers[i]`, for each i."""
    order = layers.argsort(kind="stable")
    table = upload({"places": order, "rows": rows[order]}, tokens.device)
    distinct, counts = (each.tolist() for each in np.unique(layers, return_counts=True))
    first = states[distinct[0]]
    picked = first.new_empty(len(layers), first.shape[1])
    groups = table["places"].split(counts), tokens[table["rows"]].split(counts)
    for layer, places, own in zip(distinct, *groups, strict=True):
        picked.index_copy_(0, places, states[layer].index_select(0, own))
    return picked
