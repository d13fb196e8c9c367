"""The layout of the 0.1 fork: dense prompt logits inside `prompt_logprobs`.

On the way in it becomes an ordinary dense part of the prompt. On the way out, that part's rows
become the fork's table. Nothing in between knows of it.
"""

import dataclasses
import os
from typing import Any

import torch

from vllm_logits.checks import OptionError
from vllm_logits.plugin.frontend.row_buffer import RowBuffer
from vllm_logits.request.columns import Column
from vllm_logits.request.cost import Asked, Cost
from vllm_logits.request.options import LogitsParams, View
from vllm_logits.request.spec import Spec

_OPTION = "in_prompt_logprobs"
_VIEW = View(dense=True, dtype="float32")


def is_default_for(request: Any) -> bool:
    """For sampling params, or for the body of an HTTP request whose reply could hold the table."""
    if getattr(request, "prompt_logprobs", None) is None:
        return False
    if getattr(request, "stream", False) or getattr(request, "use_beam_search", False):
        return False
    return os.environ.get("LOGITS_IN_PROMPT_LOGPROBS", "").strip().lower() in ("1", "true")


def for_http(ask: LogitsParams, request: Any) -> LogitsParams:
    """A server applies the default itself, since most of its routes cannot carry the table."""
    if is_default_for(request):
        ask = dataclasses.replace(ask, in_prompt_logprobs=True)
    if ask.in_prompt_logprobs and (request.stream or ask.encoding == "binary"):
        raise _refusal(
            'needs a JSON reply that is not streamed. Ask for {"prompt": {"dense": true}} instead.'
        )
    return ask


def views(ask: LogitsParams, params: Any, offline: bool) -> list[tuple[str, str, str, View]]:
    """The part to add, if any: its name, source, option and view.

    Without a view of the user's own it is also `prompt_logits`, the only place for a lone token.
    """
    if not (ask.in_prompt_logprobs or (offline and is_default_for(params))):
        return []
    if params.prompt_logprobs is None:
        raise _refusal("needs prompt_logprobs. Set prompt_logprobs=0.")
    if params.flat_logprobs:
        raise _refusal("cannot put a tensor into flat logprobs. Set flat_logprobs=False.")
    if params.prompt_logprob_start:
        raise _refusal(
            "fills prompt_logprobs[1], which prompt_logprob_start leaves out. Unset that."
        )
    return [("prompt" if ask.prompt is None else _OPTION, "prompt", _OPTION, _VIEW)]


def costs(asked: Asked) -> list[Cost]:
    """The table is a copy of the rows, and over HTTP it is always a nested list."""
    parts = [part for spec, _ in asked for part in spec.parts.values() if part.option == _OPTION]
    if not parts:
        return []
    row = Column(torch.float32, (parts[0].head.vocab_size + 1,))
    return [Cost(f"logits.{_OPTION}", True, row, sum(p.view.num_rows for p in parts), "json")]


class Table:
    """`[T, V + 1]`: the logits, and then a column that repeats one ordinary logprob."""

    def __init__(self, name: str, rows: RowBuffer, is_served: bool) -> None:
        self._name, self._rows, self._is_served = name, rows, is_served
        self._values: torch.Tensor | None = None

    @classmethod
    def of(cls, spec: Spec, rows: dict[str, RowBuffer]) -> "Table | None":
        for name, part in spec.parts.items():
            if part.option == _OPTION:
                return cls(name, rows[name], spec.destination != "python")
        return None

    def prepare(self) -> None:
        """Allocates as the last row arrives, where a failure ends only this request."""
        if self._rows.complete and self._values is None:
            self._values = torch.nn.functional.pad(self._rows.read().dense, (0, 1))

    def attach(self, output: Any) -> None:
        if self._values is None or (entry := _first_entry(output.prompt_logprobs)) is None:
            return
        if not isinstance(entry.logprob, torch.Tensor):  # cumulative outputs share their entries
            self._values[:, -1] = entry.logprob
        if not self._is_served:
            entry.logprob = self._values
            return
        # vLLM's handler needs a number in the entry, so the table waits for `add_to_reply`.
        output._logits_table = self._values
        if self._name == "prompt":
            output.prompt_logits = None


def add_to_reply(holder: dict[str, Any], output: Any) -> None:
    """`holder` is the part of a reply that has the output's `prompt_logprobs`."""
    if (table := getattr(output, "_logits_table", None)) is not None:
        _first_entry(holder["prompt_logprobs"])["logprob"] = table


def _first_entry(prompt_logprobs: Any) -> Any:
    """The second prompt token's own entry, which vLLM lists first. None for a one-token prompt."""
    if prompt_logprobs is None or len(prompt_logprobs) < 2 or not prompt_logprobs[1]:
        return None
    return next(iter(prompt_logprobs[1].values()))


def _refusal(problem: str) -> OptionError:
    return OptionError(f"logits.{_OPTION}", f"(or LOGITS_IN_PROMPT_LOGPROBS) {problem}")
