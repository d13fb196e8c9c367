"""What a dump is asked to do with each record, and the requests that follow from that."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from vllm_logits.dump.examples import Example
from vllm_logits.request.options import View, view_options
from vllm_logits.scoring.inputs import Windows
from vllm_logits.tokens import Options

# Those that an engine and /v1/completions both take, and that leave one answer for each prompt.
SAMPLING_OPTIONS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "seed",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "min_tokens",
    "ignore_eos",
    "stop",
    "stop_token_ids",
)


@dataclass(frozen=True, kw_only=True)
class Task:
    """The command's flags that decide what a record holds."""

    view: View
    columns: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    id_column: str | None = None
    truncate: bool = False
    add_eos: bool = False
    allow_dropped: bool = False
    chat_template: str | None = None
    special_tokens: bool = True
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    assistant_only: bool = False
    windows: Windows | None = None
    generate: int | None = None
    sampling: dict[str, Any] = field(default_factory=dict)
    sparse: int | None = None

    def options(self, date: str | None = None) -> Options:
        """Returns how to tokenize a record, before its own fields are read."""
        return Options(
            special_tokens=self.special_tokens,
            add_eos=self.add_eos,
            generate=bool(self.generate),
            for_retrieval=bool(self.sparse),
            assistant_only=self.assistant_only,
            allow_dropped=self.allow_dropped,
            chat_template=self.chat_template,
            date=date,
            template_kwargs=self.template_kwargs,
            add_generation_prompt=False,
        )

    def view_of(self, example: Example) -> dict[str, Any]:
        options = view_options(self.view) | {"start": 0}
        if self.view.sample:
            options["seed"] = _own_seed(self.view.seed, example)
        if self.generate:
            return options
        positions = example.positions
        if positions[0] + len(positions) == len(example.token_ids):
            return options | {"start": int(positions[0])}
        [gaps] = np.nonzero(np.diff(positions) > 1)
        spans = np.stack([positions[[0, *(gaps + 1)]], positions[[*gaps, -1]] + 1], axis=1)
        return options | {"spans": spans.tolist()}

    def sampling_of(self, example: Example) -> dict[str, Any]:
        seed = _own_seed(self.sampling.get("seed"), example)
        return self.sampling | {"seed": seed, "max_tokens": len(example.positions)}


def _own_seed(seed: int | None, example: Example) -> int:
    """Each record has its own, which is the same in every run."""
    return ((seed or 0) * 2**40 + example.number) % 2**63
