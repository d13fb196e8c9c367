"""Returns dense prompt logits inside `prompt_logprobs`, as this project's 0.1 fork of vLLM did.

At admission, the option `in_prompt_logprobs` becomes an ordinary dense part. At delivery, that
part's rows become the fork's table. The engine core and the workers do not know the difference.
"""

import dataclasses
import os
from typing import Any

import torch

from vllm_logits.checks import OptionError
from vllm_logits.request.columns import Column
from vllm_logits.request.cost import Cost, Specs
from vllm_logits.request.options import LogitsParams, View
from vllm_logits.request.spec import Spec

_OPTION = "in_prompt_logprobs"
_VIEW = View(dense=True, dtype="float32")


def is_default_for(request: Any) -> bool:
    """Returns whether the environment turns the table on for these sampling params or HTTP body."""
    if getattr(request, "prompt_logprobs", None) is None:
        return False
    if getattr(request, "stream", False) or getattr(request, "use_beam_search", False):
        return False
    return os.environ.get("LOGITS_IN_PROMPT_LOGPROBS", "").strip().lower() in ("1", "true")


def for_http(options: LogitsParams, request: Any) -> LogitsParams:
    """Applies the environment's default to a request on one of the routes that can send a table."""
    if is_default_for(request):
        options = dataclasses.replace(options, in_prompt_logprobs=True)
    if options.in_prompt_logprobs and (request.stream or options.encoding == "binary"):
        raise _refusal(
            'needs a JSON reply that is not streamed. Ask for {"prompt": {"dense": true}} instead.'
        )
    return options


def views(options: LogitsParams, params: Any, offline: bool) -> list[tuple[str, str, str, View]]:
    """Returns the (name, source, option, view) of the part that fills the table, if one is wanted.

    If the user has no prompt view, the part is named "prompt" and also fills `prompt_logits`. A
    one-token prompt has no entry in `prompt_logprobs`, so that is the only place for its row.
    """
    if not (options.in_prompt_logprobs or (offline and is_default_for(params))):
        return []
    if params.prompt_logprobs is None:
        raise _refusal("needs prompt_logprobs. Set prompt_logprobs=0.")
    if params.flat_logprobs:
        raise _refusal("cannot put a tensor into flat logprobs. Set flat_logprobs=False.")
    if params.prompt_logprob_start:
        raise _refusal(
            "fills prompt_logprobs[1], which prompt_logprob_start leaves out. Unset that."
        )
    return [("prompt" if options.prompt is None else _OPTION, "prompt", _OPTION, _VIEW)]


def costs(specs: Specs) -> list[Cost]:
    """Returns the cost of the tables. Each is a copy of the rows, and over HTTP it is JSON."""
    parts = [part for spec, _ in specs for part in spec.parts.values() if part.option == _OPTION]
    if not parts:
        return []
    row = Column(torch.float32, (parts[0].head.vocab_size + 1,))
    return [Cost(f"logits.{_OPTION}", True, row, sum(p.view.num_rows for p in parts), "json")]


@dataclasses.dataclass
class LegacyTable:
    """`values` is `[T, V + 1]`: the logits, and a column that repeats the logprob it replaces."""

    part_name: str
    is_served: bool
    values: torch.Tensor | None = None

    @classmethod
    def of(cls, spec: Spec) -> "LegacyTable | None":
        for name, part in spec.parts.items():
            if part.option == _OPTION:
                return cls(name, spec.destination != "python")
        return None

    def fill(self, dense: torch.Tensor) -> None:
        self.values = torch.nn.functional.pad(dense, (0, 1))

    def attach(self, output: Any) -> None:
        if self.values is None or (entry := _first_entry(output.prompt_logprobs)) is None:
            return
        # Cumulative outputs share their entries, so this one may hold the table already.
        if not isinstance(entry.logprob, torch.Tensor):
            self.values[:, -1] = entry.logprob
        if not self.is_served:
            entry.logprob = self.values
            return
        # vLLM's HTTP handler needs a number in the entry, so `add_to_reply` inserts the table.
        output._logits_table = self.values
        if self.part_name == "prompt":
            output.prompt_logits = None


def add_to_reply(holder: dict[str, Any], output: Any) -> None:
    """Puts the output's table into `holder`, the JSON object that has its `prompt_logprobs`."""
    if (table := getattr(output, "_logits_table", None)) is not None:
        _first_entry(holder["prompt_logprobs"])["logprob"] = table


def _first_entry(prompt_logprobs: Any) -> Any:
    """Returns the entry of the prompt's second token, or None if the prompt has only one."""
    if prompt_logprobs is None or len(prompt_logprobs) < 2 or not prompt_logprobs[1]:
        return None
    return next(iter(prompt_logprobs[1].values()))


def _refusal(problem: str) -> OptionError:
    return OptionError(f"logits.{_OPTION}", f"(or LOGITS_IN_PROMPT_LOGPROBS) {problem}")
