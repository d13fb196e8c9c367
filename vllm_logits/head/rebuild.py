"""Implements `Head.view`, by running the engine's own chunk loop over stored states."""

from bisect import bisect_left
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray

from vllm_logits.arrays import AGGREGATES
from vllm_logits.checks import OptionError
from vllm_logits.compute import layers
from vllm_logits.compute.chunks import compute
from vllm_logits.compute.device import Workspace
from vllm_logits.compute.final_norm import FinalNorm
from vllm_logits.compute.projection import OutputBuffer, Projection
from vllm_logits.compute.results import as_rows
from vllm_logits.compute.segments import Segments
from vllm_logits.logits import NO_TARGET, Logits, position_fields
from vllm_logits.memory import may_share
from vllm_logits.request.columns import HeadShape, columns
from vllm_logits.request.layers import Available
from vllm_logits.request.options import View, with_layers_of
from vllm_logits.request.spec import ViewSpec


def apply(
    view: View,
    states: Logits,
    head: Callable[[torch.Tensor], torch.Tensor],
    shape: HeadShape,
    device: torch.device,
    head_id: str | None,
    norm: FinalNorm | None = None,
) -> Logits:
    """Computes a view of stored states on `device`, and returns it as CPU tensors.

    The logits are `head(states.hidden)`, or under a lens `head(norm(...))` of that layer.
    """
    if view.start:
        raise OptionError("view.start", "does not apply here. Slice the result instead.")
    if view.next_ids is not None:
        raise OptionError("view.next_ids", "does not apply here. Use gather instead.")
    positions = states.positions.cpu().numpy()
    try:
        chosen = np.arange(len(states)) if view.spans is None else _rows_in(view.spans, positions)
        view = with_layers_of(view, _held_layers(states, norm))
        spec = ViewSpec.of(view, positions[chosen], shape.vocab_size)
    except OptionError as error:
        raise error.under("view") from None
    workspace, segments = Workspace(), Segments.whole([spec], shape)
    project = Projection(head, shape.vocab_size, workspace)
    source = _StoredRows(states, chosen, segments, project, norm, device)
    results = compute(segments, source, workspace, _raise)

    arrays: dict[str, Any] = {}
    if results is None:  # There are no rows, so only aggregates have a value.
        for name, (dtype, row) in columns(spec.wanted, shape).items():
            arrays[name] = torch.empty((int(name in AGGREGATES), *row), dtype=dtype)
    else:
        for name, raw in results.layout().arrays(results.buffer, 0).items():
            own = raw if may_share(len(raw), len(results.buffer)) else np.array(raw)
            arrays[name] = as_rows(own, columns(spec.wanted, results.head)[name])
    for name in AGGREGATES.keys() & arrays.keys():
        [row] = arrays[name]
        arrays[name] = row if results else row.fill_(AGGREGATES[name].identity)
    return Logits(
        vocab_size=shape.vocab_size,
        temperature=view.temperature,
        head_id=head_id if spec.has_states else None,
        layers=list(spec.layers) or None,
        norm_id=states.norm_id if spec.layers else None,
        # Hidden states that were taken under a lens give that lens's logits.
        lens=states.lens if reads_hidden(view) else view.lens,
        **position_fields(torch.from_numpy(positions[chosen]), states.start),
        **arrays,
    )


def reads_hidden(view: View) -> bool:
    """Returns whether a view needs a result's `hidden`. Any other needs only its `residuals`."""
    return view.lens is None and (view.needs_head or view.hidden)


def _held_layers(states: Logits, norm: FinalNorm | None) -> Available:
    held = states.layers or []
    advice = f"but the result has the layers {held}. Choose among those."
    return Available(held, None if norm is None else norm.num_blocks, advice)


class _StoredRows:
    """Feeds the chosen rows of a result to the chunk loop, as its `RowSource`."""

    is_collective = False

    def __init__(
        self,
        states: Logits,
        chosen: NDArray[np.intp],
        segments: Segments,
        project: Projection,
        norm: FinalNorm | None,
        device: torch.device,
    ) -> None:
        self.device, self.hidden_column = device, segments.head.hidden
        self._project, self._chosen, self._hidden = project, torch.from_numpy(chosen), states.hidden
        self._segments, self._norm = segments, norm
        self._layers: layers.States = {}
        if states.residuals is not None:
            self._layers = dict(zip(states.layers, states.residuals.unbind(1), strict=True))
            self._chosen_there = self._chosen.to(states.residuals.device)
        self._positions, self._targets = states.positions, states.target_ids
        # Positions seed the draws. They repeat if texts were joined, whose draws must differ.
        if (self._positions.diff() <= 0).any():
            self._positions = states.start + torch.arange(len(states))
        if self._targets is None:
            self._targets = torch.full((len(states),), NO_TARGET)

    def logits(self, rows: slice, destination: OutputBuffer | None) -> torch.Tensor:
        return self._project(self.hidden(rows), destination)

    def hidden(self, rows: slice) -> torch.Tensor:
        if self._norm is None or not self._segments.has_lens:
            return self._hidden[self._chosen[rows]].to(self.device)
        lenses = self._segments.options["lens"][self._segments.owners[rows]]
        states = layers.at_layers(self._layers, lenses, self._chosen_there[rows])
        return self._norm(states.to(self.device))

    def residuals(self, rows: slice) -> torch.Tensor:
        return layers.residuals(self._layers, self._segments, rows, self._chosen_there[rows])

    def target_ids(self, rows: slice) -> torch.Tensor:
        targets = self._targets[self._chosen[rows]].to(self.device, torch.int64)
        return targets.masked_fill(targets < 0, NO_TARGET)

    def positions(self, rows: slice) -> torch.Tensor:
        return self._positions[self._chosen[rows]].to(self.device)


def _rows_in(spans: Any, positions: NDArray[np.int64]) -> NDArray[np.intp]:
    """Returns the indexes of the rows inside the spans. Each position there must have a row."""
    present = np.unique(positions).tolist()
    for first, stop in spans:
        if bisect_left(present, stop) - bisect_left(present, first) != stop - first:
            raise OptionError(
                "spans",
                f"holds [{first}, {stop}], but the result lacks some of those positions. "
                "Choose among its `positions`.",
            )
    return np.flatnonzero(np.ravel(spans).searchsorted(positions, "right") % 2)


def _raise(index: int, error: Exception) -> NoReturn:
    raise error
