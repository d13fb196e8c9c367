"""What a request asks for, checked as far as is possible without knowing the model."""

import dataclasses
import difflib
import numbers
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import torch

VALUE_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
PARTS = ("prompt", "output", "processed")
ENCODINGS = ("base64", "json", "binary")
_MIN_TEMPERATURE, _MAX_TEMPERATURE = 1e-6, 1e6


class OptionError(ValueError):
    """An option cannot be honoured. `option` is its path, such as `logits.prompt.top_k`."""

    def __init__(self, option: str, problem: str) -> None:
        super().__init__(option, problem)
        self.option = option
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.option} {self.problem}"

    def under(self, parent: str) -> "OptionError":
        """The same error, for an option that sits inside `parent`."""
        return OptionError(f"{parent}.{self.option}", self.problem)


@dataclass(frozen=True, kw_only=True)
class View:
    """What to return for each row of logits. The statistics come with every view.

    Attributes:
        dense: Return every logit.
        top_k: Return this many of the highest logits, and their ids.
        gather: Return the logits of these token ids, in this order.
        sample: Return this many draws, with replacement, from each row's distribution.
        seed: With a position, it fixes that row's draws. By default each request gets a new one.
        max_pool: Return each token's highest logit over the rows.
        hidden: Return the head's input. Alone, it skips the head, and so the statistics.
        start: The first prompt position to return; negative counts from the end.
        temperature: The statistics and the draws are of softmax(logits / temperature).
        dtype: The type of returned logits and hidden states; by default, as computed.
    """

    dense: bool = False
    top_k: int | None = None
    gather: Sequence[int] | None = None
    sample: int | None = None
    seed: int | None = None
    max_pool: bool = False
    hidden: bool = False
    start: int = 0
    temperature: float = 1.0
    dtype: str | None = None

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            checked = field.default if value is None else _CHECKS[field.name](field.name, value)
            object.__setattr__(self, field.name, checked)
        if self.seed is not None and not self.sample:
            raise OptionError("seed", "seeds the draws of sample. Ask for those, or leave it out.")

    @property
    def needs_head(self) -> bool:
        return not self.hidden or any(
            (self.dense, self.top_k, self.gather, self.sample, self.max_pool)
        )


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

    prompt: View | None = None
    output: View | None = None
    processed: View | None = None
    in_prompt_logprobs: bool = False
    encoding: str | None = None

    def __post_init__(self) -> None:
        check_flag("in_prompt_logprobs", self.in_prompt_logprobs)
        if self.encoding not in (None, *ENCODINGS):
            refuse("encoding", f"one of {', '.join(ENCODINGS)}", self.encoding)
        for part in PARTS:
            if getattr(self, part) is None:
                continue
            view = parse_view(getattr(self, part), part)
            if view.start and part != "prompt":
                raise OptionError(
                    f"{part}.start", "applies to the prompt only. Slice the result instead."
                )
            if view.hidden and part == "processed":
                raise OptionError(f"{part}.hidden", "would be the same as output's. Ask there.")
            object.__setattr__(self, part, view)


def parse_params(value: object, allow_empty: bool = False) -> LogitsParams:
    """Read what a user put under `"logits"`."""
    params: LogitsParams = _parse(LogitsParams, value, "logits", '{"prompt": {"top_k": 5}}')
    if not (allow_empty or params.in_prompt_logprobs or any(getattr(params, p) for p in PARTS)):
        raise OptionError(
            "logits", f"asks for nothing. Give one of {', '.join(PARTS)}, or leave it out."
        )
    return params


def parse_view(value: object, path: str) -> View:
    return _parse(View, value, path, '{"top_k": 5}')


def view_options(view: View) -> dict[str, Any]:
    """The options that differ from their defaults, as plain data that `View` accepts."""
    options = ((field, getattr(view, field.name)) for field in dataclasses.fields(view))
    return {field.name: value for field, value in options if value != field.default}


def check_names(given: Iterable[object], valid: Sequence[str], path: str) -> None:
    """Refuse the first unknown name, and point to the valid one that is nearest."""
    for name in given:
        if name not in valid:
            [nearest] = difflib.get_close_matches(str(name)[:64].lower(), valid, n=1, cutoff=0)
            shown = reprlib.repr(name).strip("'")
            raise OptionError(
                f"{path}.{shown}",
                f"is not an option. Did you mean {nearest}? The options are {', '.join(valid)}.",
            )


def refuse(option: str, expected: str, value: object) -> NoReturn:
    raise OptionError(option, f"must be {expected}, not {reprlib.repr(value)}.")


def is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def check_flag(option: str, value: Any) -> bool:
    if not isinstance(value, bool):
        refuse(option, "true or false", value)
    return value


def check_count(option: str, value: Any) -> int:
    if not is_integer(value) or value < 1:
        refuse(option, "an integer of 1 or more", value)
    return int(value)


def check_temperature(option: str, value: Any) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and _MIN_TEMPERATURE <= value <= _MAX_TEMPERATURE):
        refuse(option, f"a number from {_MIN_TEMPERATURE:g} to {_MAX_TEMPERATURE:g}", value)
    return float(value)


def _check_integer(option: str, value: Any) -> int:
    if not is_integer(value):
        refuse(option, "an integer", value)
    return int(value)


def _check_seed(option: str, value: Any) -> int:
    if not is_integer(value) or not -(2**63) <= value < 2**63:
        refuse(option, "an integer that fits 64 signed bits", value)
    return int(value)


def _check_ids(option: str, value: Any) -> tuple[int, ...]:
    ids = value.tolist() if isinstance(value, np.ndarray | torch.Tensor) else value
    if not isinstance(ids, list | tuple | range) or not ids:
        refuse(option, "a list of one or more token ids", value)
    for index, token_id in enumerate(ids):
        if not (type(token_id) is int or is_integer(token_id)) or token_id < 0:
            refuse(f"{option}[{index}]", "a token id (an integer of 0 or more)", token_id)
    return tuple(map(int, ids))


def _check_dtype(option: str, value: Any) -> str:
    name = str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else value
    if not isinstance(name, str) or name not in VALUE_DTYPES:
        refuse(option, f"one of {', '.join(VALUE_DTYPES)}", value)
    return name


_CHECKS = {
    "dense": check_flag,
    "top_k": check_count,
    "gather": _check_ids,
    "sample": check_count,
    "seed": _check_seed,
    "max_pool": check_flag,
    "hidden": check_flag,
    "start": _check_integer,
    "temperature": check_temperature,
    "dtype": _check_dtype,
}


def _parse(cls: type[Any], value: object, path: str, example: str) -> Any:
    if isinstance(value, cls):
        return value
    if not isinstance(value, Mapping):
        refuse(path, f"a mapping of options, such as {example}", value)
    check_names(value, [field.name for field in dataclasses.fields(cls)], path)
    try:
        return cls(**value)
    except OptionError as error:
        raise error.under(path) from None
