"""A rehearsal of a costly chunk, for an engine's profiling run."""

from collections.abc import Callable

import torch

from vllm_logits.compute import kernels, views
from vllm_logits.compute.device import Workspace
from vllm_logits.compute.plan import Piece, Segment, chunk_rows
from vllm_logits.request.columns import Column, HeadShape
from vllm_logits.request.options import View
from vllm_logits.request.spec import ViewSpec

_COSTLY_TOP_K = 2048  # too many for the Triton kernels, so that torch's temporaries count
_USUAL_TOP_K = (0, 20, 128)


def run(head: Callable[[torch.Tensor], torch.Tensor], hidden: torch.Tensor, most_rows: int) -> None:
    """Takes the device memory of a step. On a GPU it also compiles and checks the usual kernels.

    Args:
        hidden: A row for each request that a step can sample.
        most_rows: The most tokens in a step.
    """
    kept = head(hidden)  # the copy of the sampled rows is held while prompt rows are reduced
    vocab_size = kept.shape[1]
    rows = min(chunk_rows(vocab_size), most_rows)
    logits = head(hidden[:1].repeat_interleave(rows, dim=0))
    shape = HeadShape(Column.of(hidden), Column.of(logits))
    # If only some rows are dense or sample, those are copied out of the chunk.
    costly = View(dense=True, top_k=min(_COSTLY_TOP_K, vocab_size), sample=1, max_pool=True)
    pieces = []
    for index, (view, count) in enumerate([(costly, rows - 1), (View(), 1)]):
        segment = Segment(ViewSpec.of(view, range(count), vocab_size), shape, 0, count, False)
        pieces.append(Piece(index, segment, 0, count))
    table = views.RowTable(pieces, [0, 1], logits.device)
    zeros = logits.new_zeros(rows, dtype=torch.int64)
    arrays = views.apply_views(table, logits, zeros, lambda: zeros, kept[:1].clone(), Workspace())
    arrays.get("dense", logits).float()  # as a view's `dtype` would
    for top_k in _USUAL_TOP_K:
        kernels.reduce_alike(None, logits[:1], zeros[:1], min(top_k, vocab_size), 1)
