"""How a bad option or argument is reported, and the checks that several functions share."""

import difflib
import numbers
import reprlib
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import torch

VALUE_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
MIN_TEMPERATURE, MAX_TEMPERATURE = 1e-6, 1e6


class OptionError(ValueError):
    """An option cannot be honoured. `option` is its path, such as `logits.prompt.top_k`."""

    def __init__(self, option: str, problem: str) -> None:
        super().__init__(option, problem)
        self.option = option
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.option} {self.problem}"

    def under(self, parent: str) -> "OptionError":
        """Returns the same error, with `parent` put before the path of its option."""
        return OptionError(f"{parent}.{self.option}", self.problem)


def refuse(option: str, expected: str, value: object) -> NoReturn:
    raise OptionError(option, f"must be {expected}, not {reprlib.repr(value)}.")


def check_names(given: Iterable[object], valid: Sequence[str], path: str) -> None:
    """Refuses the first unknown name, and suggests the most similar valid one."""
    for name in given:
        if name not in valid:
            [nearest] = difflib.get_close_matches(str(name)[:64].lower(), valid, n=1, cutoff=0)
            shown = reprlib.repr(name).strip("'")
            raise OptionError(
                f"{path}.{shown}",
                f"is not an option. Did you mean {nearest}? The options are {', '.join(valid)}.",
            )


def is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def check_count(option: str, value: Any) -> int:
    if not is_integer(value) or value < 1:
        refuse(option, "an integer of 1 or more", value)
    return int(value)


def check_temperature(option: str, value: Any) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and MIN_TEMPERATURE <= value <= MAX_TEMPERATURE):
        refuse(option, f"a number from {MIN_TEMPERATURE:g} to {MAX_TEMPERATURE:g}", value)
    return float(value)
