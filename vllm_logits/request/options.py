"""The logits options of a request, validated as far as is possible without the model."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, cast

import numpy as np
import torch
from pydantic import AfterValidator, PlainValidator

from vllm_logits.arrays import HEAD_OPTIONS, HEADLESS_OPTIONS, OPTIONS
from vllm_logits.checks import VALUE_DTYPES, OptionError
from vllm_logits.request import fields, id_lists
from vllm_logits.request.fields import Count, Flag, Integer, Seed, Temperature
from vllm_logits.request.id_lists import IdList, TokenIds
from vllm_logits.request.layers import Available, read_layers

PARTS = ("prompt", "output", "processed")
ENCODINGS = ("base64", "json", "binary")

_List = Sequence[int] | np.ndarray | torch.Tensor
_Table = Sequence[Sequence[int]] | np.ndarray | torch.Tensor
Gather = Annotated[_List | _Table | TokenIds, PlainValidator(id_lists.read_gather)]
NextIds = Annotated[_List, PlainValidator(id_lists.read_next_ids)]
Layers = Annotated[_List, PlainValidator(read_layers)]
Spans = Annotated[_Table, PlainValidator(id_lists.read_spans)]


@dataclass(frozen=True, kw_only=True)
class View:
    """What to return for each row of logits. The statistics come too, if the LM head runs.

    Attributes:
        dense: Return every logit.
        top_k: Return this many of the highest logits, and their ids.
        gather: Return the logits of these token ids, in this order. For a prompt it may also be
            `[R, N]`: a list for each returned row, in which -1 pads and gives -inf.
        sample: Return this many draws, with replacement, from each row's distribution.
        seed: The seed and a row's position fix its draws. By default each request gets a new one.
        max_pool: Return each token's highest logit over the rows.
        hidden: Return the LM head's input. Alone, it skips the head.
        layers: Return the residual stream after each of these numbers of blocks; negative counts
            from the end. Alone or with `hidden`, it skips the head.
        lens: Compute everything else from this layer, through the final norm and the LM head.
        start: The first prompt position to return; negative counts from the end.
        spans: Instead of `start`, the prompt positions to return, as ascending `[first, stop]`.
        next_ids: The prompt's last position gets a row for each of these ids, as its target.
        temperature: The statistics and the draws are of softmax(logits / temperature).
        dtype: The type of returned logits and states. The default is the model's own.
    """

    dense: Flag = False
    top_k: Count | None = None
    gather: Gather | None = None
    sample: Annotated[Count, AfterValidator(id_lists.check_width)] | None = None
    seed: Seed | None = None
    max_pool: Flag = False
    hidden: Flag = False
    layers: Layers | None = None
    lens: Integer | None = None
    start: Integer = 0
    spans: Spans | None = None
    next_ids: NextIds | None = None
    temperature: Temperature = 1.0
    dtype: Annotated[str, fields.one_of(list(VALUE_DTYPES))] | None = None

    def __post_init__(self) -> None:
        fields.validate(self)
        if self.seed is not None and not self.sample:
            raise OptionError("seed", "seeds the draws of sample. Ask for those, or leave it out.")
        if self.spans is not None and self.start:
            raise OptionError("spans", "takes the place of start. Give only one of them.")

    @property
    def needs_head(self) -> bool:
        given = vars(self).get
        is_headless = any(map(given, HEADLESS_OPTIONS)) and self.lens is None
        return any(map(given, HEAD_OPTIONS)) or not is_headless


def needed_views(view: View) -> dict[str, str]:
    """Maps each option that the view uses to the entry of `allowed_views` that covers it."""
    used = {option: option for option in OPTIONS if getattr(view, option)}
    return used if view.lens is None else used | {"lens": "layers"}


def with_layers_of(view: View, available: Available) -> View:
    """Returns the view with its layers numbered from 0. Refuses any that is not available."""
    if view.layers is None and view.lens is None:
        return view
    layers = None if view.layers is None else available.find_all("layers", tuple(view.layers))
    lens = None if view.lens is None else available.find("lens", view.lens)
    is_same = (layers, lens) == (view.layers, view.lens)
    return view if is_same else dataclasses.replace(view, layers=layers, lens=lens)


def gathered_ids(view: View) -> TokenIds | None:
    """Returns `view.gather` as `TokenIds`, whether it is one list or a list for each row."""
    return view.gather.checked if isinstance(view.gather, IdList) else cast(Any, view.gather)


def parse_view(value: object, path: str) -> View:
    return fields.parse(View, value, path, 'a mapping of options, such as {"top_k": 5}')


def merge_view(shared: Mapping[str, Any], own: object, path: str) -> View:
    """Returns one prompt's view, in which its `own` options override the `shared` ones."""
    if isinstance(own, View) and shared:
        raise OptionError(
            path, "is a View, which sets every option. Give a dict, to keep the shared ones."
        )
    own = {} if own is None else own
    return parse_view({**shared, **own} if isinstance(own, Mapping) else own, path)


_PartView = Annotated[View, PlainValidator(lambda value: parse_view(value, ""))]


@dataclass(frozen=True, kw_only=True)
class LogitsParams:
    """The typed form of `extra_args["logits"]`.

    Attributes:
        prompt: A view of the raw logits at each prompt position.
        output: A view of the raw logits behind each generated token.
        processed: A view of the logits that each generated token was really drawn from.
        in_prompt_logprobs: Also put dense prompt logits where the 0.1 fork put them.
        encoding: The form of arrays in an HTTP reply. It has no effect offline.
    """

    prompt: _PartView | None = None
    output: _PartView | None = None
    processed: _PartView | None = None
    in_prompt_logprobs: Flag = False
    encoding: Annotated[str, fields.one_of(ENCODINGS)] | None = None

    def __post_init__(self) -> None:
        fields.validate(self)
        for part, view in (("output", self.output), ("processed", self.processed)):
            if view is not None:
                _check_generated(view, part)


def _check_generated(view: View, part: str) -> None:
    for option in ("start", "spans", "next_ids"):
        if getattr(view, option):
            instead = "Use gather" if option == "next_ids" else "Slice the result"
            raise OptionError(f"{part}.{option}", f"applies to the prompt only. {instead} instead.")
    if isinstance(view.gather, TokenIds):
        raise OptionError(
            f"{part}.gather",
            "takes a list for each row only in the prompt, whose rows are known. Give one list.",
        )
    for option in HEADLESS_OPTIONS:
        if part == "processed" and getattr(view, option):
            raise OptionError(f"{part}.{option}", "would be the same as output's. Ask there.")
    if part == "processed" and view.lens is not None:
        raise OptionError(f"{part}.lens", "does not apply to the sampler's logits. Ask in output.")


def parse_params(value: object, allow_empty: bool = False) -> LogitsParams:
    """Validates what a user put under `"logits"`."""
    expected = 'a mapping of options, such as {"prompt": {"top_k": 5}}'
    params = fields.parse(LogitsParams, value, "logits", expected)
    if not (allow_empty or params.in_prompt_logprobs or views_of(params)):
        raise OptionError(
            "logits", f"asks for nothing. Give one of {', '.join(PARTS)}, or leave it out."
        )
    return params


def views_of(params: LogitsParams) -> dict[str, View]:
    return {part: view for part in PARTS if (view := getattr(params, part)) is not None}


def given_options(view: View, base: View | None = None) -> dict[str, Any]:
    """Returns the options that differ from those of `base`, or from their defaults."""
    others = vars(base or _DEFAULT_VIEW)
    return {
        name: value
        for name, value in vars(view).items()
        if value is not others[name] and value != others[name]
    }


def view_options(view: View, base: View | None = None) -> dict[str, Any]:
    """Returns `given_options` in a form that JSON can hold and that `View` accepts."""
    plain = given_options(view, base)
    if (ids := plain.get("gather")) is not None:
        plain["gather"] = ids.encoded() if isinstance(ids, TokenIds) else tuple(ids)
    return plain


_DEFAULT_VIEW = View()
