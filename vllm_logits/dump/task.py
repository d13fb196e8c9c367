"""The checked options of a dump, and the request that follows from them for each record."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from vllm_logits.dump.examples import Example
from vllm_logits.head import Head
from vllm_logits.request.options import View
from vllm_logits.scoring.arguments import Windows
from vllm_logits.scoring.plan import spans_of
from vllm_logits.tokens import Options


@dataclass(frozen=True, kw_only=True)
class Task:
    """docs/dump.md describes the flags that these come from. `options.read_task` makes one."""

    # These say which rows to keep, and what to keep of them.
    view: View
    assistant_only: bool = False
    windows: Windows | None = None
    generate: int | None = None
    sampling: dict[str, Any] = field(default_factory=dict)
    sparse: int | None = None
    head: Head | None = None

    # These say how to read the input.
    format: str | None = None
    encoding: str | None = None
    splits: list[str] = field(default_factory=list)
    excluded: list[str] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    id_column: str | None = None
    skips_bad_records: bool = False

    # These say how to tokenize it.
    truncate: bool = False
    add_eos: bool = False
    allow_dropped: bool = False
    chat_template: str | None = None
    special_tokens: bool = True
    template_kwargs: dict[str, Any] = field(default_factory=dict)

    shard_bytes: float = 128 << 20

    def options(self, date: str | None = None) -> Options:
        """Returns how to tokenize a record. The record's own fields may then change that."""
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

    def view_of(self, example: Example) -> View:
        """Returns the view with this example's positions and its seed."""
        own: dict[str, Any] = {"start": 0, "spans": None}
        if self.view.sample:
            own["seed"] = _own_seed(self.view.seed, example)
        if not self.generate:
            positions = example.positions
            if positions[0] + len(positions) == len(example.token_ids):
                own["start"] = int(positions[0])
            else:
                own["spans"] = spans_of(positions)
        return dataclasses.replace(self.view, **own)

    def sampling_of(self, example: Example) -> dict[str, Any]:
        seed = _own_seed(self.sampling.get("seed"), example)
        return self.sampling | {"seed": seed, "max_tokens": len(example.positions)}


def _own_seed(seed: int | None, example: Example) -> int:
    """Returns a seed that differs between records, and is the same for a record in every run."""
    return ((seed or 0) * 2**40 + example.number) % 2**63
