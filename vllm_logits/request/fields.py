"""The field types of options and settings. pydantic validates them, and we word the errors.

The classes that use these are plain dataclasses, so a bad value raises an `OptionError`.
"""

import dataclasses
import functools
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, TypeVar, cast

import torch
from pydantic import Field, PlainValidator, TypeAdapter, ValidationError, WrapValidator

from vllm_logits import checks
from vllm_logits.checks import check_names, refuse

_T = TypeVar("_T")


def expecting(expected: str) -> WrapValidator:
    """Reports any failure as "must be `expected`". It accepts numpy scalars as Python numbers."""

    def validate(value: Any, check: Callable[[Any], Any]) -> Any:
        if isinstance(value, numbers.Real) and not isinstance(value, int):
            value = int(value) if isinstance(value, numbers.Integral) else float(value)
        try:
            return check(value)
        except ValidationError:
            refuse("", expected, value)

    return WrapValidator(validate)


def one_of(names: Sequence[str]) -> PlainValidator:
    def check(value: Any) -> str:
        name = str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else value
        if not isinstance(name, str) or name not in names:
            refuse("", f"one of {', '.join(names)}", value)
        return name

    return PlainValidator(check)


Flag = Annotated[bool, Field(strict=True), expecting("true or false")]
Integer = Annotated[int, Field(strict=True), expecting("an integer")]
Count = Annotated[int, PlainValidator(lambda value: checks.check_count("", value))]
Seed = Annotated[
    int, Field(strict=True, ge=-(2**63), lt=2**63), expecting("an integer that fits 64 signed bits")
]
Temperature = Annotated[float, PlainValidator(lambda value: checks.check_temperature("", value))]


def validate(instance: Any) -> None:
    """Validates and normalises each field of a frozen dataclass in place. None means default."""
    for name, default, adapter in _fields(instance.__class__):
        if (value := getattr(instance, name)) is None or value is default:
            value = default
        else:
            try:
                value = adapter.validate_python(value)
            except ValidationError as error:
                # A validator does not know its field, so it names only the place inside it.
                own = error.errors()[0]["ctx"]["error"]
                raise checks.OptionError(name + own.option, own.problem) from None
        object.__setattr__(instance, name, value)


def parse(cls: type[_T], value: object, path: str, expected: str) -> _T:
    """Builds the dataclass from a mapping. Errors name the option as it sits under `path`."""
    if isinstance(value, cls):
        return value
    if not isinstance(value, Mapping):
        refuse(path, expected, value)
    check_names(value, [name for name, *_ in _fields(cast(Any, cls))], path)
    try:
        return cls(**value)
    except checks.OptionError as error:
        raise error.under(path) from None


@functools.cache
def _fields(cls: Any) -> list[tuple[str, Any, TypeAdapter[Any]]]:
    found: Any = dataclasses.fields(cls)
    return [(each.name, each.default, TypeAdapter(each.type)) for each in found]
