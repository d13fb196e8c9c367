"""In the core: keeps requests that ask for logits from reading the prefix cache of older weights.

vLLM keeps that cache when weights or a LoRA adapter are replaced. After such a change, these
requests get a new `cache_salt`, so they fill and share blocks of their own. Others are left alone.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from vllm_logits.plugin.worker import weights
from vllm_logits.request.spec import STAMP, extra_args

Report = dict[str, Any]  # From `weights.describe`.
# Calls to the workers that are known to change nothing.
_READ_ONLY = (weights.METHOD, "vllm_logits_head")


class WeightVersions:
    """Gives a number to each version of the model, and of each adapter, that fills an engine's
    cache. The versions that filled it first have 0, and need no salt.

    Attributes:
        is_needed: Whether any request has asked for logits. Until then, workers are not asked.
        is_in_doubt: Whether a call to the workers may have changed weights since they reported.
        has_reports: Whether the workers have been asked about the present weights.
    """

    def __init__(self) -> None:
        self.is_needed = self.is_in_doubt = self.has_reports = False
        self._numbers, self._reports = itertools.count(1), list[Report]()
        # The requests that use each adapter, by its id and by whether they have `load_inplace`.
        self._users: defaultdict[tuple[int, bool], WeakSet[Any]] = defaultdict(WeakSet)
        self.reset()

    def reset(self) -> None:
        self._is_empty, self._model, self._loads = True, 0, weights.loads()
        # By name and path, as in vLLM's keys: the id that the adapter is loaded as, and its number.
        self._adapters: dict[tuple[str, str], tuple[int | None, int]] = {}

    def compare(self, reports: list[Report]) -> None:
        """Takes new numbers for what has changed. A doubt that no reports can lift is a change."""
        has_changed = self._loads != weights.loads()  # That counts workers in this process.
        if self.is_in_doubt:
            has_changed |= not reports or _model_of(reports) != _model_of(self._reports)
            for adapter_id, _ in _adapters_of(reports) ^ _adapters_of(self._reports):
                self.unload(adapter_id)
        if has_changed and not self._is_empty:
            self._model = next(self._numbers)
        self._reports, self.is_in_doubt, self._loads = reports, False, weights.loads()

    def unload(self, adapter_id: int) -> None:
        """Makes the next request for this adapter take a new number."""
        for key, (own_id, number) in self._adapters.items():
            if own_id == adapter_id:
                self._adapters[key] = None, number

    def salt_for(self, request: Any) -> str:
        """Notes a request that is about to run. The salt is empty if no weights have changed."""
        if self.is_in_doubt or self._loads != weights.loads():
            self.compare([])  # The workers cannot be asked in the middle of scheduling a step.
            self.has_reports = False
        self._is_empty = False
        adapter = 0 if request.lora_request is None else self._adapter_number(request)
        return f"\0vllm-logits {self._model} {adapter}" if self._model or adapter else ""

    def _adapter_number(self, request: Any) -> int:
        lora = request.lora_request
        adapter_id, key = lora.lora_int_id, (lora.lora_name, lora.lora_path)
        self._users[adapter_id, lora.load_inplace].add(request)
        # In a batch with both kinds of request, vLLM may put off the reload, so share nothing.
        others = self._users[adapter_id, not lora.load_inplace]
        is_mixed = any(not other.is_finished() for other in others)
        if lora.load_inplace or is_mixed:
            self.unload(adapter_id)
        own_id, number = self._adapters.get(key, (None if is_mixed else adapter_id, 0))
        number = number if own_id == adapter_id else next(self._numbers)
        self._adapters[key] = None if is_mixed else adapter_id, number
        return number


def _model_of(reports: list[Report]) -> list[Any]:
    return [(report["loads"], report["checksum"]) for report in reports]


def _adapters_of(reports: list[Report]) -> set[tuple[int, int]]:
    return {adapter for report in reports for adapter in report["adapters"]}


def around_rpc(call: Callable[..., Any], core: Any, method: Any, *args: Any, **kwargs: Any) -> Any:
    """Every update from another process, and `apply_model`, comes through `collective_rpc`."""
    if method in _READ_ONLY:
        # The engine may have gone to sleep since the caller looked, and its weights are then away.
        if core.model_executor.is_sleeping:
            return [None]
    elif (versions := _of_core(core)) is not None:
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
        if versions.is_needed and (versions.is_in_doubt or not versions.has_reports):
            versions.compare(_reports_of(core))
            versions.has_reports = True
    return add(core, request, *args, **kwargs)


def look_up(find: Callable[..., Any], manager: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    """The salt is chosen as late as this, since weights may change while a request waits."""
    if (versions := vars(manager).get("_logits")) is not None:
        salt = versions.salt_for(request)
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


def _reports_of(core: Any) -> list[Report]:
    """Returns each worker's report, or none at all if any cannot give one."""
    # Under torchrun each rank would judge by its own share, and their schedulers must agree.
    backend = core.vllm_config.parallel_config.distributed_executor_backend
    if backend == "external_launcher" or core.model_executor.is_sleeping:
        return []
    try:
        reports = core.model_executor.collective_rpc(weights.METHOD)
    except Exception:  # Workers without the plugin fail the request later, and say why.
        return []
    return reports if all(reports) else []


def _asks(request: Any) -> bool:
    return STAMP in extra_args(request.sampling_params)
