"""How the plugin reports problems: its log, refused requests, and requests that fail later."""

import functools
import logging

from vllm_logits.protocol.errors import Code, tagged

logger = logging.getLogger("vllm.logits")  # As a child of vLLM's logger, it uses vLLM's handlers.


def failure(cause: str, code: Code = Code.ROWS_FAILED) -> str:
    """Returns the message, with its error code, that ends a request which is already running."""
    return tagged(f"This request could not be given its logits: {cause}.", code)


def refusal(message: str, option: str = "logits", code: Code | None = None) -> ValueError:
    """Returns a ValueError that vLLM treats as the client's fault: a 400, with no traceback."""
    error = _refusal_type()(message)
    vars(error).update(parameter=option, code=code)
    return error


@functools.cache
def _refusal_type() -> type[ValueError]:
    # Refusals also report an unsupported vLLM, so they must work if this class has moved.
    try:
        from vllm.exceptions import VLLMValidationError
    except ImportError:
        return ValueError

    class LogitsRequestError(VLLMValidationError, ValueError):
        def __str__(self) -> str:
            return str(self.args[0])

        def __reduce__(self) -> tuple[type[ValueError], tuple[str]]:
            return ValueError, (str(self),)

    return LogitsRequestError
