"""All that we wrap and read of Dynamo. If any of it is missing, logits requests are refused."""

import functools
import logging
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from vllm_logits.plugin.compat import survey
from vllm_logits.plugin.compat.patching import wrap, wrap_seam
from vllm_logits.plugin.compat.seams import Seam
from vllm_logits.plugin.dynamo import handlers

logger = logging.getLogger("vllm.logits")

_TESTED = "1.6.1"
_HANDLERS = "dynamo.vllm.handlers"
_BY_TOKENS = "async _generate_token_mode request context request_id"
SEAMS = (
    Seam(
        _HANDLERS,
        "DecodeWorkerHandler",
        {
            _BY_TOKENS: "dynamo.handlers:decode",
            "async _generate_text_mode request context request_id": "dynamo.handlers:by_text",
        },
    ),
    Seam(_HANDLERS, "PrefillWorkerHandler", {_BY_TOKENS: "dynamo.handlers:prefill"}),
    Seam(
        _HANDLERS,
        "BaseWorkerHandler",
        uses="engine_client config _resolve_lora_request _to_local_dp_rank",
    ),
    Seam(
        _HANDLERS,
        "",
        mentions='engine_client.generate( _nvext_extra_field_requested( "annotations" '
        '"engine_data" "prefill_result" "disaggregated_params" "stop_conditions" '
        '"sampling_options" "output_options" "multi_modal_data" "token_ids" "finish_reason"',
    ),
    Seam(
        "dynamo.common.configuration.groups.runtime_args",
        "",
        mentions="dyn_tool_call_parser dyn_reasoning_parser custom_jinja_template",
    ),
    Seam("dynamo.llm.exceptions", "", uses="InvalidArgument"),
)


def install(vllms_fault: str | None, module: ModuleType) -> None:
    """`module` is Dynamo's handlers. `vllms_fault` says why this vLLM gives no logits, if so."""
    if (fault := vllms_fault or _fault(module)) is None:
        from vllm.v1.engine.async_llm import AsyncLLM

        wrap(AsyncLLM, "generate", handlers.tee)
        for seam in SEAMS:
            wrap_seam(seam, module)
        return
    for name in ("DecodeWorkerHandler", "PrefillWorkerHandler"):
        if hasattr(owner := getattr(module, name, None), "generate"):
            wrap(owner, "generate", functools.partial(_guard, fault))


def _fault(module: ModuleType) -> str | None:
    package = Path(str(module.__file__)).parents[1]
    if not (lacking := survey.removed(SEAMS) + survey.missing(SEAMS, package)):
        return None
    fault = survey.refusal_text("Dynamo", _TESTED, "this Dynamo", lacking)
    logger.warning(fault)
    return fault


def _guard(
    fault: str, generate: Callable[..., Any], handler: Any, request: Any, *args: Any, **kwargs: Any
) -> Any:
    if handlers.annotations(request):
        return handlers.refusing(fault)
    return generate(handler, request, *args, **kwargs)
