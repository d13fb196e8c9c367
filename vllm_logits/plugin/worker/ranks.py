"""How a worker's tensor-parallel ranks compare notes. All must call together."""

from typing import Any

import torch


def from_all(own: Any) -> list[Any]:
    from vllm.distributed import get_tp_group

    group = get_tp_group()
    gathered = [own] * group.world_size
    if group.world_size > 1:
        torch.distributed.all_gather_object(gathered, own, group=group.cpu_group)
    return gathered
