"""Lists the seams in Dynamo and wraps them. If any is missing, requests for logits are refused."""

import functools
from pathlib import Path
from types import ModuleType

from vllm_logits.plugin.compat import survey
from vllm_logits.plugin.compat.patching import wrap, wrap_seam
from vllm_logits.plugin.compat.seams import Seam
from vllm_logits.plugin.dynamo import handlers
from vllm_logits.plugin.errors import logger

_TESTED = "1.6.1"
_HANDLERS = "dynamo.vllm.handlers"
_BY_TOKENS = "async _generate_token_mode request context request_id"
SEAMS = (
    Seam(
        f"{_HANDLERS}:DecodeWorkerHandler",
        {
            _BY_TOKENS: "dynamo.handlers:decode",
            "async _generate_text_mode request context request_id": "dynamo.handlers:decode_text",
        },
    ),
    Seam(f"{_HANDLERS}:PrefillWorkerHandler", {_BY_TOKENS: "dynamo.handlers:prefill"}),
    Seam(
        f"{_HANDLERS}:BaseWorkerHandler",
        uses="engine_client config _resolve_lora_request _to_local_dp_rank",
    ),
    Seam(
        _HANDLERS,
        mentions='engine_client.generate( _nvext_extra_field_requested( "annotations" '
        '"engine_data" "prefill_result" "disaggregated_params" "stop_conditions" '
        '"sampling_options" "output_options" "multi_modal_data" "token_ids" "finish_reason"',
    ),
    Seam(
        "dynamo.common.configuration.groups.runtime_args",
        mentions="dyn_tool_call_parser dyn_reasoning_parser custom_jinja_template",
    ),
    Seam("dynamo.llm.exceptions", uses="InvalidArgument"),
)


def install(error: str | None, module: ModuleType) -> None:
    """Wraps `module`, which has Dynamo's handlers. `error` is set if this vLLM is unsupported."""
    package = Path(str(module.__file__)).parents[1]
    if error is None and (lacking := survey.removed(SEAMS) + survey.missing(SEAMS, package)):
        error = survey.refusal_text("Dynamo", _TESTED, "this Dynamo", lacking)
        logger.warning(error)
    if error is None:
        from vllm.v1.engine.async_llm import AsyncLLM

        wrap(AsyncLLM, "generate", handlers.intercept)
        for seam in SEAMS:
            wrap_seam(seam, module)
        return
    for name in ("DecodeWorkerHandler", "PrefillWorkerHandler"):
        if hasattr(owner := getattr(module, name, None), "generate"):
            wrap(owner, "generate", functools.partial(handlers.refuse_logits, error))
