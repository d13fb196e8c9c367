"""What a client raises."""

from typing import Any

NO_PLUGIN = (
    "The server's reply has no {field}. Install vllm-logits where the server runs, check that "
    "VLLM_PLUGINS does not leave it out, and restart the server."
)


class ServerError(RuntimeError):
    """The server refused a request, could not be reached, or returned no logits.

    Attributes:
        status: The HTTP status, if there was one.
        completed: For a list of prompts, the results that had arrived, by index.
    """

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.completed: dict[int, Any] = {}


class BadRequest(ServerError, ValueError):
    """A 400. It is also a ValueError, as the same mistake is offline."""


def from_reply(status: int | None, reply: Any) -> ServerError:
    """`reply` is the parsed body or stream chunk, or else its text."""
    error = reply.get("error", reply) if isinstance(reply, dict) else reply
    if isinstance(error, dict):
        status, error = status or error.get("code"), error.get("message", error)
    message = f"The server answered {status}: {str(error)[:2000]}"
    if status == 401:
        message += " Pass the server's key as api_key."
    # Stock vLLM gives this answer before it would ignore the field.
    if "max_tokens must be at least 1, got 0" in message:
        message += " " + NO_PLUGIN.format(field="logits")
    return (BadRequest if status == 400 else ServerError)(message, status)
