"""NumPy versions of vLLM's Triton kernels that prepare each step's batch and record its results.

Triton's interpreter takes milliseconds per request in each of those. Every function here takes the
arguments of the one that it replaces, which `stand_ins.py` names. `idx_mapping` maps a request's
place in the batch to its slot, which is its row in the model runner's per-request tensors.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor


def prefill_inputs(
    input_ids: Tensor,
    next_prefill_tokens: Tensor,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    all_token_ids: Tensor,
    prefill_len: Tensor,
    num_computed_tokens: Tensor,
) -> None:
    """Copies each prefilling request's next chunk into `input_ids`, and notes what follows it."""
    for _, slot, begin, end in _requests(idx_mapping, query_start_loc):
        done, total = num_computed_tokens.numpy()[slot], prefill_len.numpy()[slot]
        if done < total:
            tokens, ahead = all_token_ids.numpy()[slot], next_prefill_tokens.numpy()[:, slot]
            input_ids.numpy()[begin:end] = tokens[done : done + end - begin]
            following = tokens[done + end - begin : total][: len(ahead)]
            ahead[:] = 0
            ahead[: len(following)] = following


def next_tokens(
    num_tokens: int,
    query_start_loc: Tensor,
    idx_mapping: Tensor,
    num_computed_tokens: Tensor,
    all_token_ids: Tensor,
) -> Tensor:
    """Returns the token that follows each token of the batch, or 0 past the maximum length."""
    following = torch.zeros(num_tokens, dtype=torch.int64)
    for _, slot, begin, end in _requests(idx_mapping, query_start_loc):
        tokens = all_token_ids.numpy()[slot, num_computed_tokens.numpy()[slot] + 1 :][: end - begin]
        following.numpy()[begin : begin + len(tokens)] = tokens
    return following


def positions(
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    num_computed_tokens: Tensor,
    pos: Tensor,
    seq_lens: Tensor,
) -> None:
    seq_lens.zero_()
    done, lengths, out = num_computed_tokens.numpy(), seq_lens.numpy(), pos.numpy()
    for i, slot, begin, end in _requests(idx_mapping, query_start_loc):
        lengths[i] = done[slot] + end - begin
        out[begin:end] = np.arange(done[slot], lengths[i])


def decode_inputs(
    input_ids: Tensor,
    idx_mapping: Tensor,
    last_sampled_tokens: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    prefill_len: Tensor,
    draft_tokens: Tensor,
    cu_num_logits: Tensor,
    num_logits: int,
    num_new_sampled_tokens: int = 1,
) -> Tensor:
    """Writes the last sampled and the draft tokens to `input_ids`. Returns the rows to sample."""
    rows = np.empty(num_logits, np.int64)
    inputs, bounds = input_ids.numpy(), cu_num_logits.tolist()
    past_prefill = (seq_lens[: len(idx_mapping)] - prefill_len[idx_mapping]).tolist()
    for i, slot, _, end in _requests(idx_mapping, query_start_loc):
        count = bounds[i + 1] - bounds[i]
        rows[bounds[i] : bounds[i + 1]] = np.arange(end - count, end)
        if num_new_sampled_tokens and past_prefill[i] >= count:
            inputs[end - count] = last_sampled_tokens.numpy()[slot, 0]
        if past_prefill[i] > 0 and (drafts := count - num_new_sampled_tokens):
            inputs[end - drafts : end] = draft_tokens.numpy()[slot, :drafts]
    return torch.from_numpy(rows)


def sampled_and_rejected(
    num_sampled: Tensor,
    seq_lens: Tensor,
    cu_num_logits: Tensor,
    idx_mapping: Tensor,
    prefill_len: Tensor,
    single_token: bool = False,
) -> tuple[Tensor, Tensor]:
    if single_token:  # vLLM passes `num_sampled` uninitialized in this case.
        num_sampled.fill_(1)
    count = len(idx_mapping)
    samples = seq_lens[:count] >= prefill_len[idx_mapping]
    num_sampled *= samples
    rejected = (cu_num_logits[: count + 1].diff() - num_sampled) * samples
    return num_sampled, rejected.to(num_sampled.dtype)


def record_step(
    idx_mapping: Tensor,
    num_computed_tokens: Tensor,
    last_sampled_tokens: Tensor,
    output_bin_counts: Tensor | None,
    sampled_tokens: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    query_start_loc: Tensor | None,
    all_token_ids: Tensor,
    total_len: Tensor,
    draft_tokens: Tensor | None = None,
    draft_tokens_out: Tensor | None = None,
) -> None:
    """Appends the sampled tokens to each request's state, and advances its counters."""
    if query_start_loc is None:
        query_start_loc = torch.zeros(len(idx_mapping) + 1, dtype=torch.int32)
    lengths, kept, rejected = total_len.numpy(), num_sampled.tolist(), num_rejected.tolist()
    for i, slot, begin, end in _requests(idx_mapping, query_start_loc):
        if slot < 0:
            continue
        num_computed_tokens.numpy()[slot] += end - begin - rejected[i]
        if draft_tokens is not None and draft_tokens_out is not None:
            draft_tokens_out[slot] = draft_tokens[i]
        if kept[i]:
            new = sampled_tokens.numpy()[i, : kept[i]]
            # Async scheduling can run a step past the longest sequence allowed.
            room = all_token_ids.numpy()[slot, lengths[slot] :][: kept[i]]
            room[:] = new[: len(room)]
            lengths[slot] += kept[i]
            last_sampled_tokens.numpy()[slot] = new[-1]
            if output_bin_counts is not None:
                np.add.at(output_bin_counts.numpy()[slot], new, 1)


def gather_block_tables(
    self: Any,
    idx_mapping: Tensor,
    num_reqs_padded: int,
    num_computed_tokens: Tensor | None = None,
    **into: Any,
) -> Any:
    """Copies the batch's block tables. Blocks past a sliding window stay, as we never read them."""
    if into:
        return NotImplemented
    tables = tuple(table[:num_reqs_padded].zero_() for table in self.input_block_tables)
    for table, source, counts in zip(tables, self.block_tables, self.num_blocks.np, strict=True):
        rows, blocks = table.numpy(), source.gpu.numpy()
        for i, slot in enumerate(idx_mapping.tolist()):
            rows[i, : counts[slot]] = blocks[slot, : counts[slot]]
    self._num_dirty_rows = max(getattr(self, "_num_dirty_rows", 0), len(idx_mapping))
    return tables


def slot_mappings(
    self: Any,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    positions: Tensor,
    num_tokens_padded: int,
    out: Tensor | None = None,
) -> Tensor:
    """Returns `[cache groups, tokens]`, each token's slot in the KV cache, or -1 for padding."""
    out = (self.slot_mappings if out is None else out).fill_(-1)
    owners = np.repeat(idx_mapping.numpy(), np.diff(query_start_loc[: len(idx_mapping) + 1]))
    [rows] = np.nonzero(owners >= 0)
    for group, (table, size) in enumerate(zip(self.block_tables, self.block_sizes, strict=True)):
        if self.slot_mapping_enabled[group]:
            block, offset = np.divmod(positions.numpy()[rows], size)
            out.numpy()[group, rows] = table.gpu.numpy()[owners[rows], block] * size + offset
    return out[:, :num_tokens_padded]


def staged_writes(
    target: Tensor,
    row_stride: int | Tensor,
    rows: Tensor,
    starts: Tensor,
    contents: Tensor,
    ends: Tensor,
    groups: Tensor | None,
    **launch: int,
) -> Any:
    if groups is not None:  # With groups, `target` holds raw addresses, which only Triton reads.
        return NotImplemented
    flat, begin = target.view(-1).numpy(), 0
    for row, start, end in zip(rows.tolist(), starts.tolist(), ends.tolist(), strict=True):
        first = row * row_stride + start
        flat[first : first + end - begin] = contents.numpy()[begin:end]
        begin = end
    return None


def _requests(idx_mapping: Tensor, query_start_loc: Tensor) -> Iterator[tuple[int, int, int, int]]:
    """Yields each request's place in the batch, its slot, and the start and stop of its rows."""
    bounds = query_start_loc.tolist()
    return ((i, slot, bounds[i], bounds[i + 1]) for i, slot in enumerate(idx_mapping.tolist()))
