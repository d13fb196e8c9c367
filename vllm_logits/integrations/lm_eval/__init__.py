"""Importing this gives lm-evaluation-harness the back end `vllm-logits`."""

from vllm_logits.integrations._versions import require

require("eval")

# The harness loads its own back ends only into an empty registry, so they come first.
import lm_eval.models  # noqa: E402, F401
from lm_eval.api.registry import register_model  # noqa: E402

from vllm_logits.integrations.lm_eval.backend import NAME, Backend  # noqa: E402

register_model(NAME)(Backend)
