"""The Triton kernels, which `cuda.py` launches.

The reduction has three. `sweep` reads each logit once, and writes a few sums for each tile of a row
and the highest sort key of each small group of logits. A row's top k logits lie in its top k
groups, so `select` rereads only those groups. `finish` combines a row's tiles. For the tail, it
rereads the tiles that hold some of the top k. `pick`, `descend` and `raise_peaks` implement
`gather`, `draw` and `pool`.

bfloat16 is passed as int16, since Triton's interpreter does not convert it exactly.
"""

import triton
import triton.language as tl

_INF = tl.constexpr(float("inf"))
_LN_2 = tl.constexpr(0.6931471805599453)
_LOG2_E = tl.constexpr(1.4426950408889634)
_LOWEST_KEY = tl.constexpr(-(2**31))


@triton.jit
def _float32(raw: tl.tensor) -> tl.tensor:
    if raw.dtype == tl.int16:
        value = (raw.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        value = raw.to(tl.float32)
    return value


@triton.jit
def _key(value: tl.tensor) -> tl.tensor:
    """Returns an int32 sort key for a logit. Both zeros are equal, and any NaN is highest."""
    bits = value.to(tl.int32, bitcast=True)
    size = bits & 0x7FFFFFFF
    return tl.where(size > 0x7F800000, 0x7FC00000, tl.where(bits < 0, -size, size))


@triton.jit
def _target_logit(row: tl.tensor, target_id: tl.tensor) -> tl.tensor:
    return tl.where(target_id >= 0, _float32(tl.load(row + tl.maximum(target_id, 0))), float("nan"))


@triton.jit
def _exponents(x: tl.tensor, peak: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    """Returns the base-2 log of each logit's softmax weight, where `peak` has the weight 1."""
    scale = tl.div_rn(tl.full([], _LOG2_E, tl.float32), temperature)
    # This avoids infinity minus infinity, so that a sum is NaN only if a logit is.
    shifted = (x - tl.where(tl.abs(peak) < _INF, peak, 0.0)) * scale
    # The weight stays 0, and 0 * -inf is avoided.
    return tl.where(shifted < -200.0, -200.0, shifted)


@triton.jit
def sweep(
    logits: tl.tensor,
    stride: tl.tensor,
    vocab_size: tl.tensor,
    target_ids: tl.tensor,
    temperatures: tl.tensor,
    sums: tl.tensor,
    group_keys: tl.tensor,
    TILE: tl.constexpr,
    GROUP: tl.constexpr,
    WITH_KEYS: tl.constexpr,
) -> None:
    """Writes a tile's maximum, two softmax sums and the target's rank. A program takes one tile."""
    program, tiles = tl.program_id(0).to(tl.int64), tl.cdiv(vocab_size, TILE)
    r, first = program // tiles, (program % tiles).to(tl.int32) * TILE
    row, groups = logits + r * stride, tl.arange(0, TILE // GROUP)
    ids = first + groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    target = _target_logit(row, tl.load(target_ids + r))
    # Whole tiles are loaded without a mask, which keeps the loads vectorised for any vocabulary.
    if first + TILE <= vocab_size:
        x = _float32(tl.load(row + ids))
    else:
        x = tl.where(ids < vocab_size, _float32(tl.load(row + ids, ids < vocab_size, 0)), -_INF)
    if WITH_KEYS:
        tl.store(group_keys + program * (TILE // GROUP) + groups, tl.max(_key(x), 1))

    peak = tl.max(x)
    shifted = _exponents(x, peak, tl.load(temperatures + r))
    weights = tl.exp2(shifted)
    padding = tl.where(target == -_INF, tl.maximum(first + TILE - vocab_size, 0), 0)
    tl.store(sums + 4 * program, peak)
    tl.store(sums + 4 * program + 1, tl.sum(weights))
    tl.store(sums + 4 * program + 2, tl.sum(weights * shifted))
    tl.store(sums + 4 * program + 3, tl.sum((x >= target).to(tl.float32)) - padding)


@triton.jit
def finish(
    logits: tl.tensor,
    stride: tl.tensor,
    vocab_size: tl.tensor,
    target_ids: tl.tensor,
    temperatures: tl.tensor,
    sums: tl.tensor,
    top_offsets: tl.tensor,
    top_ids: tl.tensor,
    tail_logprobs: tl.tensor,
    target_logits: tl.tensor,
    target_ranks: tl.tensor,
    logsumexp: tl.tensor,
    entropy: tl.tensor,
    TILE: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """Combines the sums of a row's tiles into its statistics, in float64. A program takes a row."""
    r, tile, tiles = tl.program_id(0).to(tl.int64), tl.arange(0, TILES), tl.cdiv(vocab_size, TILE)
    row, own, present = logits + r * stride, sums + 4 * (r * tiles + tile), tile < tiles
    peaks = tl.load(own, present, -_INF).to(tl.float64)
    masses = tl.load(own + 1, present, 0.0).to(tl.float64)
    moments = tl.load(own + 2, present, 0.0).to(tl.float64)
    peak, temperature = tl.max(peaks, 0), tl.load(temperatures + r).to(tl.float64)
    gaps = tl.where(masses > 0, (peaks - peak) / temperature, 0.0)
    mass = tl.sum(tl.exp(gaps) * masses, 0)
    moment = tl.sum(tl.exp(gaps) * (moments * _LN_2 + gaps * masses), 0)

    peak = tl.where(tl.sum((masses != masses).to(tl.int32), 0) > 0, float("nan"), peak)
    finite = tl.abs(peak) < _INF
    tl.store(logsumexp + r, tl.where(finite, peak / temperature + tl.log(mass), peak))
    tl.store(entropy + r, tl.where(finite, tl.log(mass) - moment / mass, float("nan")))
    tl.store(target_ranks + r, tl.sum(tl.load(own + 3, present, 0.0).to(tl.int32), 0))
    tl.store(target_logits + r, _target_logit(row, tl.load(target_ids + r)))

    top_end = tl.load(top_offsets + r + 1)
    if finite & (top_end > tl.load(top_offsets + r)):
        last_id = tl.load(top_ids + top_end - 1)
        last = _float32(tl.load(row + last_id))
        for i in range(tiles):
            if tl.load(sums + 4 * (r * tiles + i)) >= last:
                ids = i * TILE + tl.arange(0, TILE)
                x = _float32(tl.load(row + ids, ids < vocab_size, 0))
                # Ties go to the lower id, so those with a higher id than the last are in the tail.
                is_tail = (ids < vocab_size) & ((x < last) | ((x == last) & (ids > last_id)))
                x = tl.where(is_tail, x, -_INF)
                highest = tl.max(x, 0)
                weight = tl.sum(tl.exp2(_exponents(x, highest, tl.load(temperatures + r))), 0)
                peaks = tl.where(tile == i, highest.to(tl.float64), peaks)
                masses = tl.where(tile == i, weight.to(tl.float64), masses)
        tail_peak = tl.max(peaks, 0)
        tail = tl.sum(
            tl.exp(tl.where(masses > 0, peaks - tail_peak, 0.0) / temperature) * masses, 0
        )
        logprob = (tail_peak - peak) / temperature + tl.log(tail / mass)
        tl.store(tail_logprobs + r, tl.minimum(logprob, 0.0))
    else:
        tl.store(tail_logprobs + r, float("nan"))


@triton.jit
def _keep_best(
    keys: tl.tensor, names: tl.tensor, count: tl.tensor, kept: tl.tensor, BITS: tl.constexpr
) -> None:
    """Stores the `names` of the `count` highest keys, in the given order. Ties go to the first."""
    # Find the lowest key to keep, a bit at a time. Only the highest BITS bits of a key can be set.
    last = tl.where(tl.sum((keys >= 0).to(tl.int32), 0) >= count, 0, _LOWEST_KEY)
    for i in range(BITS - 1):
        higher = last + (0x40000000 >> i)
        last = tl.where(tl.sum((keys >= higher).to(tl.int32), 0) >= count, higher, last)
    above, tied = keys > last, keys == last
    room = count - tl.sum(above.to(tl.int32), 0)
    chosen = above | (tied & (tl.cumsum(tied.to(tl.int32), 0) <= room))
    tl.store(kept + tl.cumsum(chosen.to(tl.int32), 0) - 1, names, chosen)
    tl.debug_barrier()  # Other threads read these values next.


@triton.jit
def select(
    logits: tl.tensor,
    stride: tl.tensor,
    vocab_size: tl.tensor,
    group_keys: tl.tensor,
    keys_stride: tl.tensor,
    offsets: tl.tensor,
    scratch: tl.tensor,
    top_ids: tl.tensor,
    top_logits: tl.tensor,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    K: tl.constexpr,
    BITS: tl.constexpr,
) -> None:
    """Writes a row's top k, unless k is above K. A program takes a row. K is a power of two."""
    r = tl.program_id(0).to(tl.int64)
    begin = tl.load(offsets + r)
    top_k = (tl.load(offsets + r + 1) - begin).to(tl.int32)
    if (top_k == 0) | (top_k > K):
        return
    row, best_groups = logits + r * stride, scratch + r * 2 * K
    best_ids = best_groups + K

    groups, num_groups = tl.arange(0, GROUPS), tl.cdiv(vocab_size, GROUP)
    peaks = tl.load(group_keys + r * keys_stride + groups, groups < num_groups, _LOWEST_KEY)
    num_best = tl.minimum(top_k, num_groups)
    _keep_best(peaks, groups, num_best, best_groups, BITS)

    slots = tl.arange(0, K * GROUP)
    filled = slots // GROUP < num_best
    candidates = tl.load(best_groups + slots // GROUP, filled, 0) * GROUP + slots % GROUP
    filled = filled & (candidates < vocab_size)
    keys = tl.where(filled, _key(_float32(tl.load(row + candidates, filled, 0))), _LOWEST_KEY)
    _keep_best(keys, candidates, top_k, best_ids, BITS)

    # Sort the k chosen logits: the place of each is the number of the others that rank above it.
    mine = tl.arange(0, K)
    ids = tl.load(best_ids + mine, mine < top_k, 0)
    raw = tl.load(row + ids)
    own, places = _key(_float32(raw))[:, None], tl.zeros([K], tl.int32)
    for first in range(0, K, 32):
        others = first + tl.arange(0, 32)
        rivals = _key(_float32(tl.load(row + tl.load(best_ids + others, others < top_k, 0))))
        rivals = tl.where(others < top_k, rivals, _LOWEST_KEY)[None, :]
        beats = (rivals > own) | ((rivals == own) & (others[None, :] < mine[:, None]))
        places += tl.sum(beats.to(tl.int32), 1)
    tl.store(top_ids + begin + places, ids, mine < top_k)
    tl.store(top_logits + begin + places, raw, mine < top_k)


@triton.jit(do_not_specialize=["lowest"])
def pick(
    logits: tl.tensor,
    stride: tl.tensor,
    ids: tl.tensor,
    id_starts: tl.tensor,
    offsets: tl.tensor,
    gathered: tl.tensor,
    lowest: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Gathers logits as raw bits, and `lowest` is the bits of -inf. A program takes a row."""
    r = tl.program_id(0).to(tl.int64)
    begin, own = tl.load(offsets + r), ids + tl.load(id_starts + r)
    count = (tl.load(offsets + r + 1) - begin).to(tl.int32)
    for first in range(0, count, BLOCK):
        i = first + tl.arange(0, BLOCK)
        token = tl.load(own + i, i < count, -1)
        value = tl.load(logits + r * stride + token, token >= 0, 0)
        tl.store(gathered + begin + i, tl.where(token >= 0, value, lowest), i < count)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    """Applies SplitMix64's finaliser, in uint64 arithmetic."""
    x = (x ^ (x >> 30)) * tl.full([], 0xBF58476D1CE4E5B9, tl.uint64)
    x = (x ^ (x >> 27)) * tl.full([], 0x94D049BB133111EB, tl.uint64)
    return x ^ (x >> 31)


@triton.jit(do_not_specialize=["vocab_size", "depth"])
def descend(
    masses: tl.tensor,
    sums: tl.tensor,
    vocab_size: tl.tensor,
    depth: tl.tensor,
    seeds: tl.tensor,
    positions: tl.tensor,
    offsets: tl.tensor,
    ids: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Builds the tree of `reference.draw` and walks down it. A program takes a row.

    Level 0 is the row of `masses`. Levels 1 to `depth` follow one another in the row of `sums`.
    """
    r = tl.program_id(0).to(tl.int64)
    leaves, tree = masses + r * vocab_size, sums + r * (vocab_size + depth)
    below, end = leaves, 0
    for level in range(depth):
        size = ((vocab_size - 1) >> level) + 1
        for first in range(0, size, 2 * BLOCK):
            i = first // 2 + tl.arange(0, BLOCK)
            left = tl.load(below + 2 * i, 2 * i < size, 0.0)
            right = tl.load(below + 2 * i + 1, 2 * i + 1 < size, 0.0)
            tl.store(tree + end + i, left + right, 2 * i < size)
        tl.debug_barrier()  # Other threads read these values next.
        below = tree + end
        end += (size + 1) // 2
    total = tl.load(below)

    golden = tl.full([], 0x9E3779B97F4A7C15, tl.uint64)
    stream = _mix(tl.load(seeds + r).to(tl.uint64) + golden)
    stream = _mix(stream + tl.load(positions + r).to(tl.uint64))
    begin = tl.load(offsets + r)
    count = (tl.load(offsets + r + 1) - begin).to(tl.int32)
    for first in range(0, count, BLOCK):
        j = first + tl.arange(0, BLOCK)
        state, node, at = _mix(stream + j.to(tl.uint64)), tl.zeros([BLOCK], tl.int32), end - 1
        for step in range(depth):
            width = ((vocab_size - 1) >> (depth - 1 - step)) + 1
            at -= width
            row = leaves if step == depth - 1 else tree + at
            state += golden
            uniform = ((_mix(state) >> 24).to(tl.float64) + 0.5) * (1 / 1099511627776)
            low = tl.load(row + 2 * node, j < count, 0.0).to(tl.float64)
            has_high = (j < count) & (2 * node + 1 < width)
            high = tl.load(row + 2 * node + 1, has_high, 0.0).to(tl.float64)
            node = 2 * node + ((uniform * (low + high) >= low) & (high > 0)).to(tl.int32)
        tl.store(ids + begin + j, tl.where(total == total, node, -100), j < count)


@triton.jit
def raise_peaks(
    logits: tl.tensor,
    stride: tl.tensor,
    vocab_size: tl.tensor,
    firsts: tl.tensor,
    stops: tl.tensor,
    slots: tl.tensor,
    pooled: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Updates the running maxima in `pooled`. A program takes one block of ids of one group."""
    group, ids = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    place, present = pooled + tl.load(slots + group) * vocab_size + ids, ids < vocab_size
    peak = tl.load(place, present, 0)
    for r in range(tl.load(firsts + group), tl.load(stops + group)):
        raw = tl.load(logits + r * stride + ids, present, 0)
        peak = tl.where(_key(_float32(raw)) > _key(_float32(peak)), raw, peak)
    tl.store(place, peak, present)
