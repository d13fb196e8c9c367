"""The checks behind `vllm-logits doctor`."""

from typing import NamedTuple


class Finding(NamedTuple):
    subject: str
    detail: str
    fine: bool = True
