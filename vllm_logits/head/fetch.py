"""Gets a head from an engine's workers. Only numbers, strings and bytes cross."""

from collections.abc import Callable
from typing import Any

import torch

from vllm_logits.checks import VALUE_DTYPES

_BLOCK_BYTES = 16 << 20
# Of a row's largest logit: a few roundings in that dtype, or TF32 in place of float32.
_TOLERANCE = {torch.float32: 2e-3, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_WAY_OUT = "Ask for dense, top_k or sample rows instead of hidden states."


def describe(llm: Any) -> dict[str, Any]:
    """The head's id, shape, dtypes, soft cap and scale."""
    if not hasattr(llm, "llm_engine"):
        raise TypeError(
            f"Head.from_llm takes a vllm.LLM, not {type(llm).__name__}. For a server or an "
            "AsyncLLM, write the head with `vllm-logits head MODEL FILE` and use Head.load."
        )
    if llm.llm_engine.is_sleeping():
        raise ValueError("The engine is asleep, and its weights are away. Call wake_up first.")
    return _agreed(_ask(llm, "describe"))


def _ask(llm: Any, question: str, *args: Any) -> list[Any]:
    """The answers of the ranks that have a head."""
    try:
        answers = llm.collective_rpc("vllm_logits_head", args=(question, *args))
    except Exception as error:
        if "vllm_logits_head" in str(error):
            raise ValueError("The engine's workers have not loaded vllm-logits.") from error
        raise
    return [answer for answer in answers if answer is not None]


def _agreed(answers: list[dict[str, Any]]) -> dict[str, Any]:
    problems = [answer["problem"] for answer in answers if "problem" in answer]
    if not answers:
        problems.append("no rank has one")
    elif any(answer != answers[0] for answer in answers):
        problems.append("the ranks disagree about it")
    if problems:
        raise ValueError(f"This model's head cannot be read: {problems[0]}. {_WAY_OUT}")
    return answers[0]


def download(llm: Any, facts: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The weight and the bias."""
    dtype, (vocab_size, width) = VALUE_DTYPES[facts["dtype"]], facts["shape"]
    weight = torch.zeros(vocab_size, width, dtype=dtype)
    bias = torch.zeros(vocab_size, dtype=dtype) if facts["has_bias"] else None
    rows = max(1, _BLOCK_BYTES // weight[0].nbytes)
    for first in range(0, vocab_size, rows):
        for pieces in _ask(llm, "rows", first, first + rows):
            for start, stop, weight_bytes, bias_bytes in pieces:
                weight[start:stop] = _tensor(weight_bytes, dtype).view(-1, width)
                if bias is not None:
                    bias[start:stop] = _tensor(bias_bytes, dtype)
    return weight, bias


def probe(llm: Any, head: Callable[[torch.Tensor], torch.Tensor], weight: torch.Tensor) -> None:
    """Rows of very different sizes show a norm or a cap that we have not accounted for."""
    hidden = torch.randn(4, weight.shape[1], generator=torch.Generator().manual_seed(0))
    typical = weight[:: max(1, len(weight) // 256)].float().norm(dim=1).mean()
    hidden *= torch.tensor([0.3, 1, 4, 30])[:, None] / typical.clamp(min=1e-2)
    hidden = hidden.bfloat16().half().float()  # exact in every dtype
    want = head(hidden).float()
    slack = _TOLERANCE[weight.dtype] * want.abs().amax(1, keepdim=True)
    answers = _ask(llm, "apply", hidden.tolist())
    engines = [_tensor(answer, torch.float32).view(len(hidden), -1) for answer in answers]
    if not engines or not all(
        e.shape == want.shape and ((e - want).abs() <= slack).all() for e in engines
    ):
        raise ValueError(
            "This model's head cannot be reproduced: its logits are more than a product, a bias, "
            f"a soft cap and a scale. {_WAY_OUT}"
        )


def _tensor(raw: bytes, dtype: torch.dtype) -> torch.Tensor:
    return torch.frombuffer(bytearray(raw), dtype=dtype)
