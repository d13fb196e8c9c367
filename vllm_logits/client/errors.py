"""What a client raises."""

import contextlib
from collections.abc import Iterator
from typing import Any

from vllm_logits.protocol import nvext
from vllm_logits.protocol.errors import FAILED_IN_ENGINE, code_in

NO_PLUGIN = (
    "The server's reply has no {field}. Install vllm-logits where the server runs, check that "
    "VLLM_PLUGINS does not leave it out, and restart the server."
)
NO_ROUTE = (
    "Texts are tokenized by the route {path}, which this server lacks. Install this release of "
    "vllm-logits where it runs, let any proxy pass that route, or give token ids."
)
OLD_SERVER = (
    "The server lacks the route /v1/logits/{route}. Install this release of vllm-logits where it "
    "runs, check that VLLM_PLUGINS does not leave it out, and let any proxy pass that route. "
    'For NVIDIA Dynamo, make the client with frontend="dynamo".'
)
DAMAGED = (
    "The reply cannot be decompressed ({cause}). Check any proxy on the way: its Content-Encoding "
    "does not match the body that it sends."
)
OVERLOADED = (429, 529)  # The second is Dynamo's.


class ServerError(RuntimeError):
    """The server refused a request, could not be reached, or returned no logits.

    Attributes:
        status: The HTTP status, if there was one.
        completed: For a list of prompts, the results that had arrived, by index. If only some
            prompts were refused, that is all the others.
    """

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.completed: dict[int, Any] = {}


class BadRequest(ServerError, ValueError):
    """A 400. It is also a ValueError, as the same mistake is offline."""


class Unreachable(ServerError):
    """The connection could not be made, or broke."""


class Silent(ServerError):
    """The server sent nothing within the timeout."""


def from_reply(status: int | None, reply: Any, sent: dict[str, Any] | None = None) -> ServerError:
    """`reply` is the parsed body or stream chunk, or else its text. `sent` is the request."""
    error = reply.get("error", reply) if isinstance(reply, dict) else reply
    is_vllms = isinstance(error, dict) and "type" in error and error.get("code") == status
    if isinstance(error, dict):
        code, details = error.get("code"), error.get("details")
        status = status or (code if isinstance(code, int) else None)
        error = f"{error.get('message', error)}" + (f" {details}" if details else "")
        status = nvext.status_in(error) or status
    message = f"The server answered {status}: {str(error)[:2000]}"
    if status == 401:
        message += " Pass the server's key as api_key."
    elif "Unsupported parameter(s)" in message and "`logits`" in message:
        message += ' If this is NVIDIA Dynamo, make the client with frontend="dynamo".'
    elif "max_tokens must be at least 1, got 0" in message:
        # Stock vLLM gives this answer before it would ignore the field.
        message += " " + NO_PLUGIN.format(field="logits")
    elif status in (502, 504):
        message += " Check that the server behind the proxy is up, and the proxy's own timeout."
    elif status in (400, 500) and not is_vllms and code_in(message) is None:
        message += proxy_hint(sent)
    return (BadRequest if status == 400 else ServerError)(message, status)


def proxy_hint(sent: dict[str, Any] | None) -> str:
    """What to add to a failure that a binary reply could have caused."""
    if not sent or sent.get("logits", {}).get("encoding") != "binary":
        return ""
    return (
        " If a proxy reads the server's replies as JSON, as those for prefill do, make the client "
        'with encoding="base64".'
    )


@contextlib.contextmanager
def decoding(hint: str = "") -> Iterator[None]:
    """Turns a failure to read a reply, such as a missing field, into a `ServerError`."""
    try:
        yield
    except ServerError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError) as cause:
        raise ServerError(
            f"The server's reply cannot be read ({cause!r}). Check that base_url is a vLLM server."
            + hint
        ) from cause


def blames_a_prompt(error: ServerError) -> bool:
    """Whether the other prompts of the request might succeed without one of them."""
    return error.status in (400, 413) or code_in(str(error)) in FAILED_IN_ENGINE


def lacks_route(error: ServerError) -> bool:
    """A 404 that speaks of a model is about an unknown model, unless it only repeats our path."""
    words = str(error).lower().replace("logits/model", "")
    return error.status in (404, 405) and "model" not in words


def require_list(reply: Any, name: str, count: int | None = None) -> list[Any]:
    """The list `name` of a reply, which must have `count` entries."""
    entries = reply.get(name) if isinstance(reply, dict) else None
    if not isinstance(entries, list):
        raise ServerError(f"The reply has no {name}. Check that base_url is a vLLM.")
    if count not in (None, len(entries)):
        raise ServerError(
            f"The reply has {len(entries):,} {name}, and not {count:,}. Check that base_url is a "
            "vLLM, or a proxy that passes a list of prompts on whole."
        )
    return entries


def check_not_aborted(choice: dict[str, Any]) -> None:
    """An aborted prompt has only the rows that were computed until then."""
    if choice.get("finish_reason") == "abort":
        raise ServerError("The server aborted the request, as it does to pause. Try again.")
