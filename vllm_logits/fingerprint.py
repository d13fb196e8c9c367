"""Identifies an LM head by its values alone, whatever its dtype, device or sharding."""

import hashlib
import json

import torch

UNKNOWN = "unknown"  # This is the id of an unreadable head. It matches no `Head`.
_BLOCK_VALUES = 1 << 20


def checksum(weight: torch.Tensor, bias: torch.Tensor | None, first_id: int = 0) -> int:
    """Returns the checksum of the `[N, H]` rows of a head that begin at the token `first_id`.

    The checksums of a head's shards add up to that of the whole head, modulo 2^64.
    """
    device, rows = weight.device, max(1, _BLOCK_VALUES // weight.shape[1])
    by_column = _odd_factors(torch.arange(weight.shape[1] + 1, device=device), 0x2545F4914F6CDD1D)
    total = torch.zeros((), dtype=torch.int64, device=device)
    for first in range(0, len(weight), rows):
        block = slice(first, first + rows)
        sums = (_bits(weight[block]) * by_column[1:]).sum(1)
        if bias is not None:
            sums += _bits(bias[block]) * by_column[0]
        ids = torch.arange(len(sums), device=device) + first_id + first
        total += (sums * _odd_factors(ids, 0x5851F42D4C957F2D)).sum()
    return int(total)


def head_id(total: int, shape: tuple[int, int], soft_cap: float | None, scale: float) -> str:
    return digest([total % 2**64, *shape, soft_cap and float(soft_cap), float(scale)])


def digest(facts: list[object]) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]


def _bits(values: torch.Tensor) -> torch.Tensor:
    return values.detach().float().view(torch.int32).long()


def _odd_factors(index: torch.Tensor, multiplier: int) -> torch.Tensor:
    mixed = (index + 1) * multiplier
    return (mixed ^ (mixed >> 29)) * multiplier | 1
