"""A served model, in the shape that TRL's `DistillationTrainer` expects of a local teacher."""

from types import SimpleNamespace
from typing import Any, Self

import torch

from vllm_logits.client.backend import ServerBackend
from vllm_logits.scoring import identity
from vllm_logits.scoring.arguments import read_prompts
from vllm_logits.scoring.backend import Backend
from vllm_logits.scoring.scorer import score_all


def check_student(server: ServerBackend, tokenizer: Any) -> None:
    """Only token ids are sent, so the student must have the teacher's tokenizer."""
    server.check_tokenizer(
        tokenizer,
        "the student's",
        "Choose a teacher of the student's family. If only special tokens differ, give the "
        "teacher's tokenizer as processing_class.",
    )


class RemoteTeacher(torch.nn.Module):
    """Holds the teacher's LM head, and gets hidden states from the back end."""

    weight: torch.Tensor
    bias: torch.Tensor | None

    def __init__(self, backend: Backend) -> None:
        super().__init__()
        head = backend.head()
        self._backend, self._head_id = backend, head.id
        self.register_buffer("weight", head.weight)
        self.register_buffer("bias", head.bias)
        # vLLM applies the soft cap and then the scale. TRL scales first, so its cap is scaled too.
        cap = None if head.soft_cap is None else head.soft_cap * head.scale
        text = SimpleNamespace(logit_scale=head.scale, final_logit_softcapping=cap)
        self.config = SimpleNamespace(get_text_config=lambda: text)

    def get_output_embeddings(self) -> Self:
        return self

    def keep_first(self, count: int) -> None:
        """Keeps only the first `count` rows of the head."""
        self.weight = self.weight[:count]
        self.bias = None if self.bias is None else self.bias[:count]

    def hidden_states(self, ids: torch.Tensor, mask: torch.Tensor, width: int) -> torch.Tensor:
        """Returns `[B, width, H]`: the states before the last `width` tokens, or 0 for padding."""
        ids, mask = ids.cpu(), mask.bool().cpu()
        scored = mask[:, -width:].any(1).nonzero()[:, 0].tolist()
        prompts = [ids[row, :-width][mask[row, :-width]].tolist() for row in scored]
        completions = [ids[row, -width:][mask[row, -width:]].tolist() for row in scored]
        pairs = read_prompts(prompts, completions, None, {"hidden": True})
        states = self.weight.new_zeros(len(ids), width, self.weight.shape[1])
        for row, result in zip(scored, score_all(self._backend, pairs), strict=True):
            if result.head_id != self._head_id:
                raise identity.changed(f"its head_id is {result.head_id}, and was {self._head_id}")
            if not result.hidden.isfinite().all():
                raise RuntimeError(
                    "The teacher's hidden states are not finite. If it is served in float16, "
                    "serve it in bfloat16."
                )
            states[row, mask[row, -width:]] = result.hidden.to(states)
        return states
