"""The options of a dump, and the request that follows from them for each record."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import SkipValidation

from vllm_logits.checks import OptionError, check_names
from vllm_logits.dump import option_types as types
from vllm_logits.dump.examples import Example
from vllm_logits.dump.readers import formats
from vllm_logits.request import fields
from vllm_logits.request.fields import Count, Flag, one_of
from vllm_logits.request.id_lists import TokenIds
from vllm_logits.request.options import View, given_options
from vllm_logits.scoring.arguments import Windows, read_windows
from vllm_logits.scoring.plan import spans_of
from vllm_logits.tokens import Options

_SPARSE_TOP_K = 128  # A sparse vector is made from this many logits of each row.


@dataclass(frozen=True, kw_only=True)
class Task:
    """Each field but `view` is a flag, which docs/dump.md describes. `read_task` validates them."""

    # These say which rows to keep, and what to keep of them.
    view: SkipValidation[View]
    assistant_only: Flag = False
    all_positions: Flag = False
    window: Count | None = None
    stride: Count | None = None
    generate: Count | None = None
    sampling: types.Sampling = field(default_factory=dict)
    sparse: Count | None = None
    head: types.HeadOrFile | None = None
    keep: types.ExactNames = field(default_factory=list)
    shard_mib: types.Size = 128
    no_compress: Flag = False

    # These say how to read the input.
    format: Annotated[str, one_of(list(formats.KINDS))] | None = None
    encoding: types.Encoding | None = None
    split: types.Names = field(default_factory=list)
    exclude: types.Texts = field(default_factory=list)
    column: types.Names = field(default_factory=list)
    ignore: types.Names = field(default_factory=list)
    id_column: types.Name | None = None
    on_error: Annotated[str, one_of(["stop", "skip"])] = "stop"

    # These say how to tokenize it.
    truncate: Flag = False
    add_eos: Flag = False
    allow_dropped: Flag = False
    chat_template: types.ChatTemplate | None = None
    no_special_tokens: Flag = False
    template_kwargs: types.JsonObject = field(default_factory=dict)

    @property
    def windows(self) -> Windows | None:
        return read_windows(self.window, self.stride)

    def options(self, date: str | None = None) -> Options:
        """Returns how to tokenize a record. The record's own fields may then change that."""
        return Options(
            special_tokens=not self.no_special_tokens,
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


_VIEW_OPTIONS = [each.name for each in dataclasses.fields(View) if each.name != "next_ids"]
_FLAGS = [each.name for each in dataclasses.fields(Task) if each.name != "view"]
OPTIONS = [*_VIEW_OPTIONS, "store_dtype", *_FLAGS]


def read_task(options: Mapping[str, Any]) -> Task:
    """Validates flags and view options, given as keywords. A value of None means not given."""
    given = {name: value for name, value in options.items() if value is not None}
    if "store_dtype" in given and "dtype" in given:
        raise OptionError("store_dtype", "is the view's dtype. Give only one of the two.")
    check_names(given, OPTIONS, "options")
    given["dtype"] = given.get("store_dtype", given.get("dtype"))

    view = View(**{name: given[name] for name in _VIEW_OPTIONS if name in given})
    task = Task(view=view, **{name: given[name] for name in _FLAGS if name in given})
    fields.validate(task)
    _check_together(task)
    if task.sparse:
        return dataclasses.replace(task, view=View(top_k=_SPARSE_TOP_K, start=view.start))
    return task


def flag_of(option: str) -> str:
    """Returns the command's spelling of an option, or of a path such as `sampling.top_p`."""
    name, dot, rest = option.partition(".")
    return "--" + ("store_dtype" if name == "dtype" else name).replace("_", "-") + dot + rest


def _check_together(task: Task) -> None:
    if isinstance(task.view.gather, TokenIds):
        raise OptionError("gather", "must be one list of ids here, since records differ in length.")
    if task.head and not (task.view.hidden or task.view.layers):
        raise OptionError("head", "goes only with --hidden or --layers.")
    if task.all_positions and not task.view.layers:
        raise OptionError("all_positions", "goes only with --layers.")
    if task.sampling and not task.generate:
        raise OptionError("sampling", "needs --generate.")
    if task.windows and task.truncate:
        problem = "scores all of a long record, and --truncate cuts it. Give one of them."
        raise OptionError("window", problem)
    if task.sparse and (others := given_options(task.view).keys() - {"start"}):
        problem = f"keeps a vector and no rows, so it cannot go with {flag_of(min(others))}."
        raise OptionError("sparse", problem)
    values = vars(task) | vars(task.view)
    for name in ("start", "spans"):
        if task.all_positions and values[name]:
            raise OptionError("all_positions", f"cannot go with {flag_of(name)}.")
    rows = ("start", "spans", "assistant_only", "all_positions")
    for name in ("window", "truncate", *rows, "sparse", "add_eos"):
        if task.generate and values[name]:
            problem = "keeps the rows of the teacher's answer, so it cannot go with"
            raise OptionError("generate", f"{problem} {flag_of(name)}.")


def _own_seed(seed: int | None, example: Example) -> int:
    """Returns a seed that differs between records, and is the same for a record in every run."""
    return ((seed or 0) * 2**40 + example.number) % 2**63
