"""Importing this package registers the model `vllm-logits` with lm-evaluation-harness."""

from vllm_logits.integrations._versions import require

require("eval")

# The harness loads its own models only while its registry is empty, so they must come first.
import lm_eval.models  # noqa: E402, F401
from lm_eval.api.registry import register_model  # noqa: E402

from vllm_logits.integrations.lm_eval.model import NAME, VllmLogitsLM  # noqa: E402

register_model(NAME)(VllmLogitsLM)
