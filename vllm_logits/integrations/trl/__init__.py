"""Teachers behind `vllm serve`, for TRL's distillation trainers."""

from vllm_logits.integrations._versions import require

require("trl")

from vllm_logits.integrations.trl.teacher_client import TeacherClient  # noqa: E402
from vllm_logits.integrations.trl.trainer import RemoteDistillationTrainer  # noqa: E402

__all__ = ["RemoteDistillationTrainer", "TeacherClient"]
