"""Keeps requests for logits from reading prefix cache blocks that older weights computed.

vLLM keeps that cache when weights or a LoRA adapter are replaced. After such a change, these
requests get a new `cache_salt`, so they fill and share blocks of their own. Others are unchanged.
"""

import itertools
from collections import defaultdict
from typing import Any
from weakref import WeakSet

from vllm_logits.plugin.compat.patching import Original
from vllm_logits.plugin.ipc import weight_loads
from vllm_logits.protocol.worker_rpc import HEAD_METHOD, WEIGHTS_METHOD
from vllm_logits.request.spec import STAMP, extra_args

Report = dict[str, Any]  # What `describe` of worker/weights.py returns for one worker.


class WeightVersions:
    """Numbers the versions of the model and of each adapter. The first have 0, and need no salt.

    Attributes:
        is_needed: Whether any request has wanted logits. Until then, no reports are fetched.
        may_be_stale: Whether an RPC may have changed the weights since the last reports.
        has_reports: Whether reports have been fetched for the present weights.
    """

    def __init__(self) -> None:
        self.is_needed = self.may_be_stale = self.has_reports = False
        self._numbers, self._reports = itertools.count(1), list[Report]()
        # Maps (adapter id, `load_inplace`) to the requests that use the adapter in that way.
        self._users: defaultdict[tuple[int, bool], WeakSet[Any]] = defaultdict(WeakSet)
        self.reset()

    def reset(self) -> None:
        self._is_empty, self._model, self._loads = True, 0, weight_loads.count
        # Maps (name, path), which vLLM's block hashes use, to (id while loaded, version number).
        self._adapters: dict[tuple[str, str], tuple[int | None, int]] = {}

    def compare(self, reports: list[Report]) -> None:
        """Gives new numbers to what has changed. Without reports, a possible change counts too."""
        has_changed = self._loads != weight_loads.count  # This sees only in-process workers.
        if self.may_be_stale:
            has_changed |= not reports or _model_of(reports) != _model_of(self._reports)
            for adapter_id, _ in _adapters_of(reports) ^ _adapters_of(self._reports):
                self.unload(adapter_id)
        if has_changed and not self._is_empty:
            self._model = next(self._numbers)
        self._reports, self.may_be_stale, self._loads = reports, False, weight_loads.count

    def unload(self, adapter_id: int) -> None:
        """Makes the next request for this adapter start a new version of it."""
        for key, (own_id, number) in self._adapters.items():
            if own_id == adapter_id:
                self._adapters[key] = None, number

    def salt_for(self, request: Any) -> str:
        """Records that a request will run, and returns its salt: empty if no weights changed."""
        if self.may_be_stale or self._loads != weight_loads.count:
            self.compare([])  # No RPC can be made while a step is being scheduled.
            self.has_reports = False
        self._is_empty = False
        adapter = 0 if request.lora_request is None else self._adapter_number(request)
        return f"\0vllm-logits {self._model} {adapter}" if self._model or adapter else ""

    def _adapter_number(self, request: Any) -> int:
        lora = request.lora_request
        adapter_id, key = lora.lora_int_id, (lora.lora_name, lora.lora_path)
        self._users[adapter_id, lora.load_inplace].add(request)
        # If requests with and without `load_inplace` run together, vLLM may delay the reload.
        # It is then unknown which weights each one gets, so none of them shares its blocks.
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


def around_rpc(call: Original, core: Any, method: Any, *args: Any, **kwargs: Any) -> Any:
    """`apply_model` and all weight updates from other processes go through `collective_rpc`."""
    if method in (HEAD_METHOD, WEIGHTS_METHOD):
        # Our methods only read weights, but those may have been offloaded since the caller checked.
        if core.model_executor.is_sleeping:
            return [None]
    elif (versions := _versions_of(core)) is not None:
        versions.may_be_stale = True
    return call(core, method, *args, **kwargs)


def add_lora(add: Original, core: Any, lora_request: Any) -> Any:
    if lora_request.load_inplace and (versions := _versions_of(core)) is not None:
        versions.unload(lora_request.lora_int_id)
    return add(core, lora_request)


def remove_lora(remove: Original, core: Any, lora_id: int) -> Any:
    if (versions := _versions_of(core)) is not None:
        versions.unload(lora_id)
    return remove(core, lora_id)


def add_request(add: Original, core: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    """Fetches the workers' reports after an RPC. vLLM calls this between steps, so that is safe."""
    if (versions := _versions_of(core)) is not None:
        versions.is_needed = versions.is_needed or _wants_logits(request)
        if versions.is_needed and (versions.may_be_stale or not versions.has_reports):
            versions.compare(_reports_of(core))
            versions.has_reports = True
    return add(core, request, *args, **kwargs)


def look_up(find: Original, manager: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    """Salts a request at its cache lookup, since the weights may change while it is queued."""
    if (versions := vars(manager).get("_logits")) is not None:
        salt = versions.salt_for(request)
        if _wants_logits(request) and salt != getattr(request, "_logits_salt", ""):
            own = (request.cache_salt or "").removesuffix(getattr(request, "_logits_salt", ""))
            request.cache_salt, request._logits_salt = own + salt or None, salt
            request.block_hashes.clear()
            request.update_block_hashes()
    return find(manager, request, *args, **kwargs)


def reset(reset_cache: Original, manager: Any) -> bool:
    """Once the prefix cache has been emptied, all requests can share blocks again."""
    if (is_done := reset_cache(manager)) and (versions := vars(manager).get("_logits")):
        versions.reset()
    return is_done


def _versions_of(core: Any) -> WeightVersions | None:
    """Returns the engine's versions, or None if it is still starting or has no cache to salt.

    With a KV connector, admission makes requests for prompt rows skip the cache altogether.
    """
    manager: Any = getattr(getattr(core, "scheduler", None), "kv_cache_manager", None)
    has_cache = manager is not None and core.vllm_config.cache_config.enable_prefix_caching
    if not has_cache or core.vllm_config.kv_transfer_config:
        return None
    if "_logits" not in vars(manager):
        manager._logits = WeightVersions()
    return manager._logits


def _reports_of(core: Any) -> list[Report]:
    """Returns each worker's report, or an empty list if any worker cannot give one."""
    # Under torchrun each rank would see only its own shard, but all their schedulers must agree.
    backend = core.vllm_config.parallel_config.distributed_executor_backend
    if backend == "external_launcher" or core.model_executor.is_sleeping:
        return []
    try:
        reports = core.model_executor.collective_rpc(WEIGHTS_METHOD)
    except Exception:  # If the workers lack the plugin, the request fails later, with that cause.
        return []
    return reports if all(reports) else []


def _wants_logits(request: Any) -> bool:
    return STAMP in extra_args(request.sampling_params)
