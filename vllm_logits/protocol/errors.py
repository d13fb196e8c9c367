"""Error codes, by which a caller can tell errors apart without reading their English text.

vLLM and Dynamo pass on only the message of an error that is raised inside them. So a code travels
as a tag at the end of the message, such as `[vllm-logits: rows_failed]`.
"""

import enum
import re

_TAG = re.compile(r"\[vllm-logits: (\w+)\]")


class Code(enum.StrEnum):
    # The engine accepted the request, and then failed to compute or deliver its rows.
    ROWS_FAILED = "rows_failed"
    # The same, because the model's sampler does not expose the logits that it samples from.
    NO_PROCESSED_ROWS = "no_processed_rows"
    # The host has no memory for the result at the moment. The same request may fit later.
    SHORT_OF_MEMORY = "short_of_memory"

    # The client assigns the other codes, from what it sees of the connection and the reply.
    UNKNOWN_MODEL = "unknown_model"
    NO_ROUTE = "no_route"
    UNREACHABLE = "unreachable"
    TIMED_OUT = "timed_out"


FAILED_IN_ENGINE = (Code.ROWS_FAILED, Code.NO_PROCESSED_ROWS)


def tagged(message: str, code: Code) -> str:
    return f"{message} [vllm-logits: {code}]"


def code_in(message: str) -> Code | None:
    """Returns the code that `tagged` has put into a message, if there is one."""
    names = _TAG.findall(message)
    return next((code for code in Code if names[-1:] == [code]), None)
