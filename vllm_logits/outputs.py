"""The attributes that hold logits on vLLM's outputs, and `from_output`, which reads them."""

from collections.abc import Iterable
from typing import Any

from vllm_logits.checks import refuse
from vllm_logits.logits import Logits

# This maps each part to the attribute that holds it. The prompt's is on the `RequestOutput`, and
# the others are on each `CompletionOutput`. HTTP replies use the same names.
ATTRIBUTES = {"prompt": "prompt_logits", "output": "logits", "processed": "processed_logits"}
GENERATED = {part: name for part, name in ATTRIBUTES.items() if part != "prompt"}


def from_output(output: Any, part: str | None = None, choice: int = 0) -> Logits:
    """Returns the logits on a vLLM `RequestOutput`, or on a reply of our client.

    Args:
        output: One prompt's output.
        part: "prompt", "output" or "processed". It may be left out if only one was asked for.
        choice: The `index` of the completion.

    Raises:
        ValueError: The output has no such rows, or has several parts and none was named.
        RuntimeError: The request failed in the engine.
    """
    if part is not None and part not in ATTRIBUTES:
        refuse("part", f"one of {', '.join(ATTRIBUTES)}", part)
    if not hasattr(output, "outputs"):
        refuse("output", "one RequestOutput, such as llm.generate(...)[0]", type(output))
    own = [each for each in output.outputs if each.index == choice]
    check_not_failed(own)
    if not own and (part != "prompt" or choice):
        raise ValueError(f"The output has no choice {choice}.")
    found = {
        name: rows
        for name, attribute in ATTRIBUTES.items()
        for holder in ([output] if name == "prompt" else own)
        if part in (None, name) and (rows := getattr(holder, attribute, None)) is not None
    }
    if not found:
        raise ValueError(
            f"The output has no {part + ' ' if part else ''}logits. Ask for them with "
            f'extra_args={{"logits": {{"{part or "prompt"}": {{}}}}}}. If you did, the plugin is '
            "not loaded: add vllm_logits to VLLM_PLUGINS, or unset that."
        )
    if len(found) > 1:
        raise ValueError(f"The output has {' and '.join(found)} logits. Choose one with part.")
    if "prompt" in found:  # With n > 1, the first choice computes the prompt's rows for all.
        check_not_failed(each for each in output.outputs if each.index == 0)
    [rows] = found.values()
    return rows


def check_not_failed(completions: Iterable[Any], reasons: Iterable[str] = ("error",)) -> None:
    for each in completions:
        if each.finish_reason in reasons:
            cause = getattr(each, "stop_reason", None) or "The engine's log has the cause."
            raise RuntimeError(f"The request failed, so its rows are not whole. {cause}")
