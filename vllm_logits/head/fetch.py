"""Downloads the LM head from an engine's workers, as plain numbers, strings and bytes.

`plugin/worker/head_reader.py` answers the three questions: "describe", "rows" and "apply".
"""

from collections.abc import Callable
from typing import Any

import torch

from vllm_logits.checks import VALUE_DTYPES
from vllm_logits.protocol.worker_rpc import HEAD_METHOD

# This sends a question and its arguments to the workers, and returns the answers of those that
# hold the head.
WorkerCall = Callable[..., list[Any]]

BLOCK_BYTES, PROBE_ROWS = 4 << 20, 4
# These tolerances are relative to a row's largest logit. They allow for a few roundings, or TF32.
TOLERANCES = {torch.float32: 2e-3, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_WAY_OUT = "Ask for dense, top_k or sample rows instead of hidden states."
_NO_PLUGIN = "The engine's workers have not loaded vllm-logits. Add vllm_logits to VLLM_PLUGINS."
NOT_REPRODUCED = (
    "This model's head cannot be reproduced: its logits are more than a product, a bias, a soft "
    f"cap and a scale. {_WAY_OUT}"
)


def worker_call_of(llm: Any) -> WorkerCall:
    """Returns the function that calls the workers of a `vllm.LLM`."""
    if not hasattr(llm, "llm_engine"):
        raise TypeError(
            f"Head.from_llm takes a vllm.LLM, not {type(llm).__name__}. For a server, use "
            "Client.head. For an AsyncLLM, write the head with `vllm-logits head MODEL FILE` and "
            "use Head.load."
        )
    if llm.llm_engine.is_sleeping():
        raise ValueError("The engine is asleep, and its weights are away. Call wake_up first.")

    def call(question: str, *arguments: Any) -> list[Any]:
        try:
            answers = llm.collective_rpc(HEAD_METHOD, args=(question, *arguments))
        except Exception as error:
            # vLLM keeps only the text of a worker's error. Our workers never raise on "describe",
            # so if that fails while the engine still answers another call, they lack the plugin.
            if question != "describe" or llm.llm_engine.is_sleeping():
                raise
            raise ValueError(_NO_PLUGIN) from error
        return [answer for answer in answers if answer is not None]

    return call


def head_description(answers: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns the head's id, shape, dtypes, soft cap and scale, if all ranks report the same."""
    problems = [answer["problem"] for answer in answers if "problem" in answer]
    if not answers:
        problems.append("no rank has one")
    elif any(answer != answers[0] for answer in answers):
        problems.append("the ranks disagree about it")
    if problems:
        raise ValueError(f"This model's head cannot be read: {problems[0]}. {_WAY_OUT}")
    return answers[0]


def rows_per_block(row_bytes: int) -> int:
    return max(1, BLOCK_BYTES // row_bytes)


def download(
    workers: WorkerCall, facts: dict[str, Any]
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Returns the `[V, H]` weight and the `[V]` bias, which it reads a block of rows at a time."""
    dtype, (vocab_size, width) = VALUE_DTYPES[facts["dtype"]], facts["shape"]
    weight = torch.zeros(vocab_size, width, dtype=dtype)
    bias = torch.zeros(vocab_size, dtype=dtype) if facts["has_bias"] else None
    rows = rows_per_block(weight[0].nbytes)
    for first in range(0, vocab_size, rows):
        for pieces in workers("rows", first, first + rows):
            for start, stop, weight_bytes, bias_bytes in pieces:
                weight[start:stop] = _tensor(weight_bytes, dtype).view(-1, width)
                if bias is not None:
                    bias[start:stop] = _tensor(bias_bytes, dtype)
    return weight, bias


def reproduces(
    workers: WorkerCall, head: Callable[[torch.Tensor], torch.Tensor], weight: torch.Tensor
) -> bool:
    """Returns whether `head` gives the engine's logits for a few random hidden states.

    Their norms differ widely, which exposes a normalization or a soft cap that `head` lacks.
    """
    hidden = torch.randn(PROBE_ROWS, weight.shape[1], generator=torch.Generator().manual_seed(0))
    typical = weight[:: max(1, len(weight) // 256)].float().norm(dim=1).mean()
    hidden *= torch.tensor([0.3, 1, 4, 30])[:, None] / typical.clamp(min=1e-2)
    hidden = hidden.bfloat16().half().float()  # These values are exact in every dtype.
    want = head(hidden).float()
    slack = TOLERANCES[weight.dtype] * want.abs().amax(1, keepdim=True)
    answers = workers("apply", hidden.tolist())
    engines = [_tensor(answer, torch.float32).view(len(hidden), -1) for answer in answers]
    return bool(engines) and all(
        e.shape == want.shape and ((e - want).abs() <= slack).all() for e in engines
    )


def _tensor(raw: bytes, dtype: torch.dtype) -> torch.Tensor:
    return torch.frombuffer(bytearray(raw), dtype=dtype)
