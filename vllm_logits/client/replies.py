"""A server's replies, in the shape of vLLM's offline outputs."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from vllm_logits.checks import refuse
from vllm_logits.client.dynamo import Unpacker, take_piece
from vllm_logits.client.errors import NO_PLUGIN, ServerError, check_not_aborted, require_list
from vllm_logits.logits import Logits
from vllm_logits.outputs import ATTRIBUTES
from vllm_logits.protocol import wire


@dataclass(kw_only=True)
class Choice:
    index: int
    text: str
    token_ids: list[int]
    finish_reason: str | None
    logits: Logits | None
    processed_logits: Logits | None


@dataclass(kw_only=True)
class Reply:
    """One prompt's reply, or one chunk of it. `response` is the server's whole JSON object."""

    prompt_token_ids: list[int] | None
    prompt_logits: Logits | None
    outputs: list[Choice]
    response: dict[str, Any] = field(repr=False)

    @classmethod
    def read(cls, response: dict[str, Any]) -> "Reply":
        """Reads the decoded reply to a single prompt."""
        choices = response["choices"]
        # Completions repeat the prompt's fields in every choice; chat has them at the top.
        holders = [response, *(choice for choice in choices if choice["index"] == 0)]

        def of_prompt(name: str) -> Any:
            return next((h[name] for h in holders if h.get(name) is not None), None)

        return cls(
            prompt_token_ids=of_prompt("prompt_token_ids"),
            prompt_logits=of_prompt("prompt_logits"),
            outputs=[_choice(choice) for choice in choices],
            response=response,
        )

    def parts(self) -> set[str]:
        """Returns the parts for which this reply has a result, even an empty one."""
        holders = (self.response, *self.response["choices"])
        return {
            p for p, name in ATTRIBUTES.items() if any(h.get(name) is not None for h in holders)
        }


def split(response: dict[str, Any], count: int, n: int) -> list[dict[str, Any]]:
    """Splits the reply to `count` prompts, with `n` choices each. It must have token ids."""
    choices, replies = require_list(response, "choices", count * n), []
    for first in range(0, len(choices), n):
        own = [choice | {"index": i} for i, choice in enumerate(choices[first : first + n])]
        prompt, generated = own[0]["prompt_token_ids"], [choice["token_ids"] for choice in own]
        counts = {"prompt_tokens": len(prompt), "completion_tokens": sum(map(len, generated))}
        reply = response | {"prompt_token_ids": prompt, "response_token_ids": generated}
        reply["usage"] = response["usage"] | counts | {"total_tokens": sum(counts.values())}
        for choice in own:  # The plugin puts any details of a prompt's usage into its choice.
            reply |= {name: choice.pop(name) for name in ("usage", "metrics") if name in choice}
        replies.append(reply | {"choices": own})
    return replies


def from_openai(response: Any, part: str | None = None, choice: int = 0) -> Logits:
    """Returns the logits in a response of the `openai` package, from `vllm serve` or from Dynamo.

    Args:
        response: A completion or a chat completion, or its dict; or a stream, or a list of its
            chunks, whose pieces are joined.
        part: "prompt", "output" or "processed". It may be left out if only one was asked for.
        choice: The index of the choice.
    """
    if part is not None and part not in ATTRIBUTES:
        refuse("part", f"one of {', '.join(ATTRIBUTES)}", part)
    is_one = isinstance(response, Mapping) or hasattr(response, "choices")
    chunks = _unpacked([response] if is_one else response, is_one)
    found: dict[str, list[Logits]] = {}
    has_choice = False
    for chunk in chunks:
        own = [each for each in _get(chunk, "choices") or () if _get(each, "index") == choice]
        has_choice |= bool(own)
        for holder in (chunk, *own):
            for name, place in ATTRIBUTES.items():
                if part in (None, name) and (result := _get(holder, place)) is not None:
                    found.setdefault(name, []).append(wire.decode_result(result))
    if not has_choice:
        raise ValueError(f"The response has no choice {choice}. A stream can be read only once.")
    if not found:
        place = ATTRIBUTES[part or "output"]
        raise ServerError(
            f'{NO_PLUGIN.format(field=place)} Or ask, with extra_body={{"logits": ...}}.'
        )
    if len(found) > 1:
        raise ValueError(f"The response has {' and '.join(found)} logits. Choose one with part.")
    [pieces] = found.values()
    return pieces[0] if len(pieces) == 1 else Logits.concat(pieces)


def _unpacked(chunks: Iterable[Any], is_one: bool) -> Iterator[Any]:
    """Yields each chunk, with those of Dynamo in the shape of vLLM's.

    A single chunk of a stream, which has no `usage`, cannot be checked for lost rows.
    """
    reader: Unpacker | None = None
    for chunk in chunks:
        if reader is None and _get(chunk, "nvext") is None:
            yield chunk
            continue
        plain = copy.deepcopy(dict(chunk)) if isinstance(chunk, Mapping) else chunk.model_dump()
        if is_one and not plain.get("usage"):
            plain |= take_piece(plain) or {}
        else:
            plain = (reader := reader or Unpacker()).unpack(plain)
        for choice in plain.get("choices") or ():
            check_not_aborted(choice)  # Dynamo itself reports an abort as an ordinary stop.
        yield plain
    if reader is not None:
        reader.finish()


def _choice(choice: dict[str, Any]) -> Choice:
    message = choice.get("message") or choice.get("delta") or {}
    return Choice(
        index=choice["index"],
        text=choice.get("text") or message.get("content") or "",
        token_ids=choice.get("token_ids") or [],
        finish_reason=choice.get("finish_reason"),
        logits=choice.get("logits"),
        processed_logits=choice.get("processed_logits"),
    )


def _get(holder: Any, name: str) -> Any:
    return holder.get(name) if isinstance(holder, Mapping) else getattr(holder, name, None)
