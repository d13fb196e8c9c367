"""Torch versions of vLLM's Triton kernels that read or write whole rows of logits.

Triton's interpreter takes up to half a second a step over those, and compares bfloat16 values by
their bits. Each function takes the arguments of the one that it replaces (see `stand_ins.py`).
"""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_DRAFT_STREAM = 1 << 30  # vLLM adds this to a draft model's positions, to give it other noise.


def temperature(logits: Tensor, expanded_idx_mapping: Tensor, temperature: Tensor) -> None:
    by_row = temperature[expanded_idx_mapping, None]
    logits /= by_row.masked_fill(by_row == 0, 1)


def min_p(logits: Tensor, expanded_idx_mapping: Tensor, min_p: Tensor) -> None:
    floor = logits.amax(1, keepdim=True) + min_p[expanded_idx_mapping, None].log()
    logits.masked_fill_(logits < floor, -math.inf)


def top_k_top_p(
    logits: Tensor, k: Tensor | None, p: Tensor | None, *hint: Any, **hints: Any
) -> Tensor:
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

    if k is None and p is None:
        return logits
    # Rows go one by one, since with p = 1 vLLM's function would still mask tokens that underflow.
    for r, row in enumerate(logits[:, None]):
        own_k = None if k is None or k[r] >= row.shape[1] else k[r : r + 1]
        own_p = None if p is None or p[r] >= 1 else p[r : r + 1]
        apply_top_k_top_p_pytorch(row, own_k, own_p, allow_cpu_sync=True)  # It works in place.
    return logits


def penalties(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    token_ids: Tensor,
    expanded_local_pos: Tensor,
    repetition_penalty: Tensor,
    frequency_penalty: Tensor,
    presence_penalty: Tensor,
    prompt_bin_mask: Tensor,
    output_bin_counts: Tensor,
) -> None:
    for r, slot in enumerate(expanded_idx_mapping.tolist()):
        row, counts = logits[r], output_bin_counts[slot].clone()
        drafts_before = token_ids[r + 1 - int(expanded_local_pos[r]) : r + 1]
        for token_id in drafts_before[drafts_before >= 0].tolist():
            counts[token_id] += 1
        if (penalty := repetition_penalty[slot]) != 1:
            seen = _bits(prompt_bin_mask[slot], len(row)) | (counts > 0)
            row[seen] *= torch.where(row[seen] > 0, 1 / penalty, penalty)
        row -= frequency_penalty[slot] * counts
        row -= presence_penalty[slot] * (counts > 0)


def grammar_mask(
    logits: Tensor,
    row_stride: int,
    owners: Tensor,
    cu_num_logits: Tensor,
    bitmasks: Tensor,
    bitmask_stride: int,
    vocab_size: int,
    MASK_STRIDE: int,
    **launch: int,
) -> None:
    for owner, bitmask in zip(owners.tolist(), bitmasks, strict=True):
        request, position = divmod(owner, MASK_STRIDE)
        if (row := cu_num_logits[request] + position) < cu_num_logits[request + 1]:
            logits[int(row)].masked_fill_(~_bits(bitmask, vocab_size), -math.inf)


def token_logprobs(logits: Tensor, token_ids: Tensor) -> Tensor:
    return logits.log_softmax(1, dtype=torch.float32).gather(1, token_ids.long())


def ranks(
    out: Tensor, logits: Tensor, row_stride: int, token_ids: Tensor, *_: int, **launch: int
) -> None:
    out.copy_((logits >= logits.gather(1, token_ids.long()[:, None])).sum(1, dtype=torch.int32))


def count_nans(logits: Tensor) -> Tensor:
    return logits.isnan().sum(1, dtype=torch.int32)


def gumbel(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    temperature: Tensor,
    seed: Tensor,
    pos: Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    **options: Any,
) -> Tensor:
    """Samples with the Gumbel noise of vLLM's kernel, so that a seed gives the same tokens."""
    if any(value is not None and value is not False for value in options.values()):
        return NotImplemented
    sampled = logits.argmax(1)
    for r, slot in enumerate(expanded_idx_mapping.tolist()):
        if slot < 0 or temperature[slot] == 0:
            continue
        row = logits[r].float() / (temperature[slot] if apply_temperature else 1)
        [ids] = np.nonzero(row.numpy() != -math.inf)
        if len(ids):
            position = int(pos[r]) + _DRAFT_STREAM * is_drafting
            uniform = (_murmur3(int(seed[slot]), position, ids) + 0.5) / 2**32
            sampled[r] = int(ids[np.argmax(row.numpy()[ids] - np.log(-np.log1p(-uniform)))])
    return sampled


def _murmur3(seed: int, position: int, ids: NDArray[np.intp]) -> NDArray[np.uint32]:
    """Returns, for each id, the 32-bit MurmurHash3 of the 64-bit seed, the position and the id."""
    prefix = np.array([seed, seed >> 32, position], np.int64).astype(np.uint32)
    state = np.zeros(1, np.uint32)
    for word in (*prefix[:, None], ids.astype(np.uint32)):
        state = _rotate(state ^ _rotate(word * 0xCC9E2D51, 15) * 0x1B873593, 13) * 5 + 0xE6546B64
    state ^= 16
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        state = (state ^ state >> shift) * factor
    return state


def _rotate(words: Any, bits: int) -> Any:
    return words << bits | words >> (32 - bits)


def _bits(words: Tensor, count: int) -> Tensor:
    unpacked = np.unpackbits(words.numpy().view(np.uint8), count=count, bitorder="little")
    return torch.from_numpy(unpacked.view(np.bool_))
