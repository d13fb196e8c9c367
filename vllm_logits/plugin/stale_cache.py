"""In the core: keeps requests that ask for logits from reading the prefix cache of older weights.

vLLM keeps that cache when weights or a LoRA adapter are replaced. After such a change, these
requests get a new `cache_salt`, so they fill and share blocks of their own. Others are left alone.
"""

import itertools
from collections.abc import Callable
from typing import Any

from vllm_logits.plugin import weights
from vllm_logits.request.spec import STAMP, extra_args

# Calls to the workers that are known to change nothing.
_READ_ONLY = (weights.METHOD, "vllm_logits_head")


class WeightVersions:
    """Numbers the weights that have filled one engine's cache. 0 is those of unsalted blocks.

    Attributes:
        is_needed: Whether any request has asked for logits. Until then, workers are not asked.
        is_empty: Whether no request has read or filled the cache since it was last reset.
        is_in_doubt: Whether a call to the workers may have changed the model since `described`.
        described: The workers' last answers about their weights. It is empty if they could not
            tell, and None if they have not been asked.
    """

    def __init__(self) -> None:
        self._numbers = itertools.count(1)
        self.described: list[Any] | None = None
        self.is_needed = self.is_in_doubt = False
        self.reset()

    def reset(self) -> None:
        self.is_empty, self._model = True, 0
        self._loads = weights.loads()
        # By name and path, as in vLLM's keys: the id that the adapter is loaded as, and its number.
        self._adapters: dict[tuple[str, str], tuple[int | None, int]] = {}

    def settle(self, described: list[Any] | None) -> None:
        """Takes the workers' present answers. Having none counts as a change."""
        has_loaded = self._loads != weights.loads()  # Those are workers in this process.
        differs = self.is_in_doubt and (not described or described != self.described)
        if (has_loaded or differs) and not self.is_empty:
            self._model = next(self._numbers)
        self.described, self.is_in_doubt, self._loads = described, False, weights.loads()

    def unload(self, adapter_id: int) -> None:
        for key, (own_id, number) in self._adapters.items():
            if own_id == adapter_id:
                self._adapters[key] = None, number

    def salt_for(self, lora: Any) -> str:
        """Notes a request that is about to run. The salt is empty if no weights have changed."""
        if self.is_in_doubt or self._loads != weights.loads():
            self.settle(None)
        self.is_empty, adapter = False, 0
        if lora is not None:
            if lora.load_inplace:
                self.unload(lora.lora_int_id)
            key = lora.lora_name, lora.lora_path
            own_id, adapter = self._adapters.get(key, (lora.lora_int_id, 0))
            adapter = adapter if own_id == lora.lora_int_id else next(self._numbers)
            self._adapters[key] = lora.lora_int_id, adapter
        return f"\0vllm-logits {self._model} {adapter}" if self._model or adapter else ""


def after_rpc(call: Callable[..., Any], core: Any, method: Any, *args: Any, **kwargs: Any) -> Any:
    """Every update from another process, and `apply_model`, comes through `collective_rpc`."""
    if method not in _READ_ONLY and (versions := _of_core(core)) is not None:
        versions.is_in_doubt = True
    return call(core, method, *args, **kwargs)


def add_lora(add: Callable[..., Any], core: Any, lora_request: Any) -> Any:
    if lora_request.load_inplace and (versions := _of_core(core)) is not None:
        versions.unload(lora_request.lora_int_id)
    return add(core, lora_request)


def remove_lora(remove: Callable[..., Any], core: Any, lora_id: int) -> Any:
    if (versions := _of_core(core)) is not None:
        versions.unload(lora_id)
    return remove(core, lora_id)


def add_request(add: Callable[..., Any], core: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    """Most calls to the workers change nothing. Here, between two steps, they can be asked."""
    if (versions := _of_core(core)) is not None:
        versions.is_needed = versions.is_needed or _asks(request)
        if versions.is_needed and (versions.is_in_doubt or versions.described is None):
            versions.settle(_described(core))
    return add(core, request, *args, **kwargs)


def look_up(find: Callable[..., Any], manager: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    """The salt is chosen as late as this, since weights may change while a request waits."""
    if (versions := vars(manager).get("_logits")) is not None:
        salt = versions.salt_for(request.lora_request)
        if _asks(request) and salt != getattr(request, "_logits_salt", ""):
            own = (request.cache_salt or "").removesuffix(getattr(request, "_logits_salt", ""))
            request.cache_salt, request._logits_salt = own + salt or None, salt
            request.block_hashes.clear()
            request.update_block_hashes()
    return find(manager, request, *args, **kwargs)


def reset(reset_cache: Callable[..., bool], manager: Any) -> bool:
    """With the old blocks gone, all requests can share the cache again."""
    if (is_done := reset_cache(manager)) and (versions := vars(manager).get("_logits")):
        versions.reset()
    return is_done


def _of_core(core: Any) -> WeightVersions | None:
    """None while the engine starts, and where there is no cache for us to salt. With a KV
    connector, requests for prompt rows read no cache at all.
    """
    manager = getattr(getattr(core, "scheduler", None), "kv_cache_manager", None)
    config = core.vllm_config
    if (
        manager is None
        or not config.cache_config.enable_prefix_caching
        or config.kv_transfer_config
    ):
        return None
    if "_logits" not in vars(manager):
        manager._logits = WeightVersions()
    return manager._logits


def _described(core: Any) -> list[Any]:
    # Under torchrun each rank would judge by its own share, and their schedulers must agree.
    backend = core.vllm_config.parallel_config.distributed_executor_backend
    if backend == "external_launcher" or core.model_executor.is_sleeping:
        return []
    try:
        answers = core.model_executor.collective_rpc(weights.METHOD)
    except Exception:  # Workers without the plugin fail the request later, and say why.
        return []
    return answers if all(answers) else []


def _asks(request: Any) -> bool:
    return STAMP in extra_args(request.sampling_params)
