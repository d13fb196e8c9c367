"""A TransformerLens *driver*, which runs a bridge's forward passes as calls of `score`."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from transformer_lens.model_bridge.driver_protocol import ForwardResult, to_torch
from transformer_lens.model_bridge.sources._driver_base import DriverBase

from vllm_logits.logits import Logits

Score = Callable[..., list[Logits]]  # This is `score` or `Client.score`, bound to its model.
INSTEAD = "Use TransformerBridge.boot_transformers for that."
# In these families, nothing comes between the embedding module and the first block. Others add
# positions, a scale or a norm there, so that `embed.hook_out` is not layer 0.
_PLAIN_EMBEDDINGS = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "gemma2")


def hook_points(layers: Sequence[int], num_blocks: int, model_type: str) -> dict[str, int]:
    """Maps each hook point that these layers give to its layer, in the model's order."""
    points = {"embed.hook_out": 0} if model_type in _PLAIN_EMBEDDINGS else {}
    for block in range(num_blocks):
        points |= {f"blocks.{block}.hook_in": block, f"blocks.{block}.hook_out": block + 1}
    return {name: layer for name, layer in points.items() if layer in layers}


class Driver(DriverBase):
    """Gives logits and residuals for every position. Padding gets zeros."""

    def __init__(self, config: Any, tokenizer: Any, score: Score, points: dict[str, int]) -> None:
        super().__init__(config, tokenizer)
        self._score, self._points = score, points
        self.supported_hook_points = frozenset(points)

    def forward(
        self,
        input_ids: Any = None,
        *,
        capture: tuple[str, ...] = (),
        intervene: Any = None,
        max_new_tokens: int = 1,
        return_logits: bool = True,
        attention_mask: Any = None,
        **others: Any,
    ) -> Any:
        if intervene:
            raise NotImplementedError(f"vllm-logits cannot intervene at {[*intervene]}. {INSTEAD}")
        if refused := [*others, *["max_new_tokens"] * (max_new_tokens != 1)]:
            raise NotImplementedError(f"vllm-logits does not take {refused[0]}. {INSTEAD}")
        for name in set(capture) - self._points.keys():
            self.refuse_hook_point(repr(name))
        ids = torch.atleast_2d(to_torch(input_ids)).cpu()
        is_token = torch.ones_like(ids) if attention_mask is None else to_torch(attention_mask)
        is_token = is_token.cpu().bool().expand_as(ids)
        layers = sorted({self._points[name] for name in capture})
        prompts = [row[kept].tolist() for row, kept in zip(ids, is_token, strict=True)]
        results = self._score(prompts, dense=return_logits, layers=layers or None)
        states = {
            layer: _padded([rows.residuals[:, index] for rows in results], is_token)
            for index, layer in enumerate(layers)
        }
        return ForwardResult(
            logits=_padded([rows.dense for rows in results], is_token) if return_logits else None,
            captured={name: states[k] for name, k in self._points.items() if name in capture},
        )

    def refuse_hook_point(self, which: str) -> NoReturn:
        raise NotImplementedError(
            f"vllm-logits has no hook point {which}. It gives the residual stream, at the layers "
            f"that the engine's setting layers offers: {sorted(set(self._points.values()))}. Layer "
            "k is blocks.k.hook_in, and the hook_out of the block before. For anything else, use "
            "TransformerBridge.boot_transformers."
        )


def _padded(rows: list[torch.Tensor], is_token: torch.Tensor) -> torch.Tensor:
    """Returns `[batch, positions, width]`, with each prompt's rows at its tokens."""
    batch = rows[0].new_zeros(*is_token.shape, rows[0].shape[1])
    for padded, kept, own in zip(batch, is_token, rows, strict=True):
        padded[kept] = own
    return batch
