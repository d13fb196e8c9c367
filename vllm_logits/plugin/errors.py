"""How the plugin refuses a request."""

import functools

from vllm_logits.protocol.errors import Code

NO_PROCESSED_ROWS = (
    "this model's sampler does not show the logits that it draws from, as when it is fused with "
    "the head. Ask for output instead of processed"
)


def refusal(message: str, option: str = "logits", code: Code | None = None) -> ValueError:
    """A ValueError that vLLM also treats as the client's fault: no traceback, and a 400."""
    error = _refusal_type()(message)
    vars(error).update(parameter=option, code=code)
    return error


@functools.cache
def _refusal_type() -> type[ValueError]:
    # Built on demand, and with care, since it also reports a vLLM that we do not know.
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
