"""The checks behind `vllm-logits doctor`: `installation.py` runs first, and then `parity.py`."""

from typing import NamedTuple


class Finding(NamedTuple):
    """The result of one check, which is one line of the report."""

    subject: str
    detail: str
    passed: bool = True
