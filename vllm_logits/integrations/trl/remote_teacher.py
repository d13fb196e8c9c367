"""A served model, in the shape that TRL's `DistillationTrainer` expects of a local teacher."""

from types import SimpleNamespace
from typing import Any, Self

import torch

from vllm_logits.client.watching import OtherModel, WatchedServer


def check_student(server: WatchedServer, tokenizer: Any) -> None:
    server.check_tokenizer(
        tokenizer,
        "the student's",
        "Choose a teacher of the student's family. If only special tokens differ, give the "
        "teacher's tokenizer as processing_class.",
    )


class RemoteTeacher(torch.nn.Module):
    """Only the head is here, and the module is its own output layer."""

    weight: torch.Tensor
    bias: torch.Tensor | None

    def __init__(self, server: WatchedServer) -> None:
        super().__init__()
        # By a client that is then dropped, with the copy that it would keep in memory.
        with server.client._with() as client:
            head = server.call(client.head)
        self._server, self._head_id = server, head.id
        self.register_buffer("weight", head.weight)
        self.register_buffer("bias", head.bias)
        # vLLM caps and then scales. TRL scales first, so its cap is that much larger.
        cap = None if head.soft_cap is None else head.soft_cap * head.scale
        text = SimpleNamespace(logit_scale=head.scale, final_logit_softcapping=cap)
        self.config = SimpleNamespace(get_text_config=lambda: text)

    def get_output_embeddings(self) -> Self:
        return self

    def keep_first(self, count: int) -> None:
        """Drops the head's later rows."""
        self.weight = self.weight[:count]
        self.bias = None if self.bias is None else self.bias[:count]

    def hidden_states(self, ids: torch.Tensor, mask: torch.Tensor, width: int) -> torch.Tensor:
        """`[B, width, H]`: the states that predict the last `width` columns, and 0 for padding."""
        ids, mask = ids.cpu(), mask.bool().cpu()
        scored = mask[:, -width:].any(1).nonzero()[:, 0].tolist()
        prompts = [ids[row, :-width][mask[row, :-width]].tolist() for row in scored]
        completions = [ids[row, -width:][mask[row, -width:]].tolist() for row in scored]
        client = self._server.client
        results = self._server.call(lambda: client.score(prompts, completions, hidden=True))
        states = self.weight.new_zeros(len(ids), width, self.weight.shape[1])
        for row, result in zip(scored, results, strict=True):
            if result.head_id != self._head_id:
                raise OtherModel(f"its head_id is {result.head_id}, and was {self._head_id}")
            assert result.hidden is not None
            if not result.hidden.isfinite().all():
                raise RuntimeError(
                    "The teacher's hidden states are not finite. If it is served in float16, "
                    "serve it in bfloat16."
                )
            states[row, mask[row, -width:]] = result.hidden.to(states)
        return states
