"""Adds the attributes that hold `Logits` to vLLM's output classes, and merges their values."""

from typing import Any

from vllm_logits.logits import Logits
from vllm_logits.outputs import GENERATED
from vllm_logits.plugin.compat.patching import Original


class LogitsAttribute:
    """An attribute that is None until set, and concatenates merged pieces only when it is read.

    Concatenating at each merge would take quadratic time while a reader is stalled.
    """

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, output: Any, owner: type) -> Logits | None:
        value = None if output is None else vars(output).get(self._name)
        if isinstance(value, list):
            value = vars(output)[self._name] = Logits.concat(value)
        return value

    def __set__(self, output: Any, value: Logits | None) -> None:
        vars(output)[self._name] = value


def declare(module: Any) -> None:
    module.RequestOutput.prompt_logits = LogitsAttribute("prompt_logits")
    for name in GENERATED.values():
        setattr(module.CompletionOutput, name, LogitsAttribute(name))


def merge(add: Original, output: Any, next_output: Any, aggregate: bool) -> None:
    """Keeps our attributes, which vLLM would drop as it merges outputs that are still unread."""
    if aggregate:
        for later in next_output.outputs:
            for earlier in output.outputs:
                if earlier.index == later.index:
                    for name in GENERATED.values():
                        _append(earlier, name, getattr(later, name))
        _append(output, "prompt_logits", next_output.prompt_logits)
    elif next_output.prompt_logits is not None:
        output.prompt_logits = next_output.prompt_logits
    # An output without completions brings only prompt rows, for a stream over HTTP.
    if vars(output).get("prompt_logits") is not None and not output.outputs:
        vars(output).update(vars(next_output) | {"prompt_logits": vars(output)["prompt_logits"]})
    elif next_output.outputs or next_output.prompt_logits is None:
        add(output, next_output, aggregate)


def _append(output: Any, name: str, piece: Logits | None) -> None:
    if piece is None:
        return
    held = vars(output).get(name)
    if isinstance(held, list):
        held.append(piece)
    else:
        vars(output)[name] = piece if held is None else [held, piece]
