"""How logits pass through Dynamo's front end, in `nvext`, the one field that it leaves open.

A request has its options in the annotation `logits:{...}`. Rows return in `engine_data.logits`.
"""

import re

PREFIX, KEY, FORMAT_VERSION = "logits:", "logits", 1
_STATUS = re.compile(r"\[vllm-logits: status (\d{3})\]")


def with_status(message: str, status: int) -> str:
    """Writes a status other than 400 into the message, as Dynamo passes on only a 400's text."""
    return message if status == 400 else f"{message} [vllm-logits: status {status:d}]"


def status_in(message: str) -> int | None:
    return int(found[1]) if (found := _STATUS.search(message)) else None


def without_plugin(role: str, worker: int | None) -> str:
    name = f"Dynamo's {role} worker" + ("" if worker is None else f" {worker}")
    return (
        f"{name} sent no logits. Install vllm-logits where it runs, check that VLLM_PLUGINS does "
        "not leave it out, and restart it."
    )
