"""TRL's `DistillationTrainer`, with its teacher behind a server. The loss is TRL's own."""

import copy
import warnings
from types import SimpleNamespace
from typing import Any

import torch
from trl import DistillationTrainer

from vllm_logits.checks import refuse
from vllm_logits.client import Client
from vllm_logits.client.backend import ServerBackend
from vllm_logits.integrations.trl.remote_teacher import RemoteTeacher, check_student


class RemoteDistillationTrainer(DistillationTrainer):
    """Hidden states cross the network, and the teacher's head stays beside the student.

    So the loss is exact over the whole vocabulary, for any `beta` and temperature.

    Args:
        model: The student, as `DistillationTrainer` takes it.
        teacher: A client of a server that has the setting `serve_head`.
        args: A `DistillationConfig`.
        **options: The other arguments of `DistillationTrainer`, such as `train_dataset`.
    """

    def __init__(self, model: Any, teacher: Client, args: Any = None, **options: Any) -> None:
        if not isinstance(teacher, Client):
            refuse("teacher", 'a vllm_logits.Client, such as Client("http://host:8000")', teacher)
        for name, value in (*options.items(), *getattr(args, "__dict__", {}).items()):
            if name.startswith("teacher_model") and value:
                raise ValueError(f"{name} is for a local teacher. Leave it out.")
        if getattr(getattr(args, "deepspeed_plugin", None), "zero_stage", None) == 3:
            raise ValueError(
                "Under ZeRO-3, TRL takes every head to be sharded, and a remote teacher's is not. "
                "Use stage 2, or FSDP."
            )
        server = ServerBackend(teacher)
        self._teacher = RemoteTeacher(server)  # A refusal should come before the student loads.
        super().__init__(model, args=args, **options)
        check_student(server, self._tokenizer)
        self._teacher_size = len(self._teacher.weight)
        self._student_size: int = self.model.config.get_text_config().vocab_size
        self._teacher.keep_first(self._student_size)
        if self._student_size > self._teacher_size and self.is_fsdp_enabled:
            raise ValueError(
                f"The student's head has {self._student_size:,} rows and the teacher's has "
                f"{self._teacher_size:,}, and a sharded head cannot be cut to match. Call "
                f"model.resize_token_embeddings({self._teacher_size}) first."
            )
        self.teacher_models = {None: self._teacher}

    def _compute_loss(self, student: Any, inputs: dict[str, Any], num_items_in_batch: Any) -> Any:
        self._teacher.to(student.get_output_embeddings().weight.device)
        if self._student_size > self._teacher_size:
            student = _WithShorterHead(student, self._teacher_size)
            inputs = inputs | {"tool_mask": _mask_of_known(inputs, self._teacher_size)}
        return super()._compute_loss(student, inputs, num_items_in_batch)

    def _get_last_hidden_state(
        self,
        model: Any,
        ids: torch.Tensor,
        mask: torch.Tensor,
        width: int,
        *rest: Any,
        **named: Any,
    ) -> torch.Tensor:
        """TRL 1.21 passes the images' tensors as one dict, `image_inputs`, and 1.20 by name."""
        if model is not self._teacher:
            model = model.whole if isinstance(model, _WithShorterHead) else model
            return super()._get_last_hidden_state(model, ids, mask, width, *rest, **named)
        if any(rest) or named.get("pixel_values") is not None:
            raise ValueError(
                "A remote teacher is sent token ids, and would not see the images. Train on text, "
                "or use DistillationTrainer with a local teacher."
            )
        # The loss ignores all rows after an id that the teacher lacks, so 0 can replace such ids.
        return self._teacher.hidden_states(ids.where(ids < self._teacher_size, 0), mask, width)


class _WithShorterHead:
    """Shows TRL the student, but with its LM head cut to the size of the teacher's."""

    def __init__(self, whole: Any, size: int) -> None:
        self.whole, self._size = whole, size
        # TRL reads this many rows of both heads, if the student's config has the field.
        text = copy.copy(whole.config.get_text_config())
        text.unpadded_vocab_size = min(size, getattr(text, "unpadded_vocab_size", None) or size)
        self.config = SimpleNamespace(get_text_config=lambda: text)

    def get_output_embeddings(self) -> Any:
        head = self.whole.get_output_embeddings()
        bias = None if head.bias is None else head.bias[: self._size]
        return SimpleNamespace(weight=head.weight[: self._size], bias=bias)


def _mask_of_known(inputs: dict[str, Any], size: int) -> torch.Tensor:
    """Returns TRL's tool mask, but also 0 after any id that is past the teacher's vocabulary."""
    ids = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], dim=1)
    mask = torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], dim=1)
    unknown = (ids >= size) & mask.bool()
    if unknown.any():
        warnings.warn(
            f"A sample has an id past the teacher's {size:,}. Its later tokens are left out of the "
            "loss.",
            stacklevel=1,
        )
    known = (unknown.cumsum(1) == 0)[:, inputs["prompt_ids"].shape[1] - 1 : -1]
    return known * inputs.get("tool_mask", inputs["completion_mask"])
