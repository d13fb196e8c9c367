"""The chunk loop, on mixes of views, with each backend's kernels. It needs no engine."""

import math
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_logits import View
from vllm_logits.arrays import AGGREGATES
from vllm_logits.compute import chunks, kernels, plan, views
from vllm_logits.compute.budget import DEFAULT
from vllm_logits.compute.device import Workspace
from vllm_logits.compute.kernels import cuda, native, reference
from vllm_logits.compute.kernels.layout import Groups, Ragged, offsets_of
from vllm_logits.compute.results import as_rows
from vllm_logits.compute.segments import Segments
from vllm_logits.request.columns import Column, HeadShape, columns
from vllm_logits.request.spec import ViewSpec

GPU = "cuda" if torch.cuda.is_available() else "cpu"
BACKENDS = {"native": (native, "cpu"), "torch": (reference, GPU), "triton": (cuda, GPU)}
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")


class Given:
    """A source whose logits are given. A row's position is its number within its segment."""

    is_collective = False

    def __init__(self, logits, counts):
        self.all, self.device, self.calls = logits, logits.device, []
        self.hidden_column = Column(logits.dtype, (1,))
        self._positions = torch.cat([torch.arange(count) for count in counts]).to(self.device)

    def logits(self, rows, destination):
        self.calls.append(rows.stop - rows.start)
        return self.all[rows].clone()

    def hidden(self, rows):
        return self.all[rows, :1]

    def target_ids(self, rows):
        return self._positions[rows] % self.all.shape[1]

    def positions(self, rows):
        return self._positions[rows]


@dataclass(eq=False)
class Numbered(Segments):
    numbers: np.ndarray


def segments_of(mix, pools_each_row=False):
    """Returns a segment for each (view, logits), with its index in `numbers`."""
    shape = HeadShape(Column(mix[0][1].dtype, (1,)), Column.of(mix[0][1]))
    specs = [ViewSpec.of(View(**view), range(len(x)), x.shape[1]) for view, x in mix]
    return Numbered(
        **vars(Segments.whole(specs, shape, pools_each_row)), numbers=np.arange(len(mix))
    )


def computed(mix, device="cpu", pools_each_row=False, is_collective=False):
    """Returns the arrays or the error of each (view, logits), and the rows of each head call."""
    found, calls = [None] * len(mix), []
    for segments in plan.passes(segments_of(mix, pools_each_row)):
        logits = torch.cat([mix[number][1] for number in segments.numbers]).to(device)
        source = Given(logits, segments.counts)
        source.is_collective, errors = is_collective, {}
        results = chunks.compute(segments, source, Workspace(), errors.__setitem__)
        offsets = dict(zip(results.layout().names, results.layout().offsets[0], strict=True))
        for i, (number, view) in enumerate(zip(segments.numbers, segments.views, strict=True)):
            arrays = {}
            for name, column in columns(view.wanted, results.head).items():
                rows = 1 if name in AGGREGATES and not pools_each_row else view.num_rows
                begin, offsets[name] = offsets[name], offsets[name] + rows * column.row_bytes
                arrays[name] = as_rows(results.buffer[begin : offsets[name]], column)
            found[number] = errors.get(i) or arrays
        calls += source.calls
    return found, calls


def textbook(view, logits, pools_each_row):
    """Returns the arrays of one view, computed alone in plain torch."""
    dtype = getattr(torch, view["dtype"]) if "dtype" in view else logits.dtype
    rows, temperature = torch.arange(len(logits)), view.get("temperature", 1)
    want = {"target_ids": rows % logits.shape[1]}
    if "hidden" in view:
        want["hidden"] = logits[:, :1].to(dtype)
    if not View(**view).needs_head:
        return want
    target, scaled = logits[rows, want["target_ids"]], logits.double() / temperature
    want["target_logits"] = target.float()
    want["target_ranks"] = (logits >= target[:, None]).sum(1).int()
    want["logsumexp"] = scaled.logsumexp(1).float()
    want["entropy"] = torch.special.entr(scaled.softmax(1)).sum(1).float()
    if "dense" in view:
        want["dense"] = logits.to(dtype)
    if "top_k" in view:
        values, ids = (x[:, : view["top_k"]] for x in logits.sort(descending=True, stable=True))
        want |= {"top_ids": ids.int(), "top_logits": values.to(dtype)}
        want["tail_logprobs"] = (
            scaled.log_softmax(1).scatter(1, ids, -math.inf).logsumexp(1).float()
        )
    if "gather" in view:
        ids = torch.tensor(view["gather"]).expand(len(logits), -1)
        want["gathered"] = logits.gather(1, ids.clamp(min=0)).where(ids >= 0, -math.inf).to(dtype)
    if "max_pool" in view:
        want["pooled"] = (logits if pools_each_row else logits.amax(0, keepdim=True)).to(dtype)
    if "sample" in view:
        masses = ((logits - logits.amax(1, keepdim=True).float()) / temperature).exp()
        layout = Ragged.uniform(len(logits), view["sample"], logits.device)
        ids = reference.draw(masses, torch.full_like(rows, view["seed"]), rows, layout)
        want["sample_ids"] = ids.view(len(logits), -1)
    return want


@st.composite
def mixes(draw):
    vocab, dtype = (
        draw(st.integers(1, 70)),
        draw(st.sampled_from(["float32", "bfloat16", "float16"])),
    )
    generator, mix = torch.Generator().manual_seed(draw(st.integers(0, 1000))), []
    for rows in draw(st.lists(st.integers(1, 5), min_size=1, max_size=5)):
        width = draw(st.integers(1, 4))
        options = {
            "dense": st.just(True),
            "top_k": st.integers(1, vocab),
            "gather": st.sampled_from(
                [
                    torch.randint(vocab, (width,), generator=generator).tolist(),
                    torch.randint(-1, vocab, (rows, width), generator=generator).tolist(),
                ]
            ),
            "sample": st.integers(1, 70),
            "max_pool": st.just(True),
            "hidden": st.just(True),
            "temperature": st.sampled_from([0.3, 2.0]),
            "dtype": st.sampled_from(["float32", "bfloat16", "float16"]),
        }
        view = draw(st.fixed_dictionaries({}, optional=options))
        if "sample" in view:
            view["seed"] = draw(st.integers(-(2**63), 2**63 - 1))
        logits = 3 * torch.randn(rows, vocab, generator=generator)
        logits[:, 1:][torch.rand(rows, vocab - 1, generator=generator) < 0.1] = -math.inf
        mix.append((view, logits.to(getattr(torch, dtype))))
    return mix


@pytest.mark.slow
@pytest.mark.parametrize("name", BACKENDS)
def test_each_view_of_a_mix_is_what_it_would_be_alone(name, monkeypatch):
    backend, device = BACKENDS[name]
    monkeypatch.setattr(kernels, "backend_for", lambda *_: backend)
    examples = 25 if name == "triton" and device == "cpu" else 200

    @settings(max_examples=examples, derandomize=True, deadline=None, database=None)
    @given(mixes(), st.sampled_from([3, 256]), st.sampled_from([500, 1 << 20]), st.booleans())
    def check(mix, chunk_rows, own_buffer, pools_each_row):
        monkeypatch.setattr(plan, "MAX_CHUNK_ROWS", chunk_rows)
        monkeypatch.setattr(plan, "OWN_BUFFER_BYTES", own_buffer)
        found, calls = computed(mix, device, pools_each_row)
        assert sum(calls) == sum(len(logits) for view, logits in mix if View(**view).needs_head)
        for got, (view, logits) in zip(found, mix, strict=True):
            want = textbook(view, logits, pools_each_row)
            assert got.keys() == want.keys()
            for array in want:
                slack = 1e-5 if array in ("logsumexp", "entropy", "tail_logprobs") else 0
                torch.testing.assert_close(got[array], want[array], rtol=slack, atol=slack)

    check()


@pytest.mark.parametrize("name", ["native", "triton"])
@pytest.mark.parametrize("vocab", [1, 2, 1025, 50_257])
def test_every_backend_draws_the_same(name, vocab):
    backend, device = BACKENDS[name]
    masses = (4 * torch.randn(4, vocab, generator=torch.Generator().manual_seed(0))).exp()
    masses[1, -1] = math.nan
    masses[2, : vocab // 2] = 0
    counts, seeds = np.array([700, 3, 130, 1]), torch.tensor([0, 1, -(2**63), 2**63 - 1])
    arrays = (masses, seeds, torch.arange(4) * 1000, torch.tensor(offsets_of(counts)))
    want = reference.draw(*arrays[:3], Ragged(counts, arrays[3]))
    *rest, offsets = (array.to(device) for array in arrays)
    assert torch.equal(backend.draw(*rest, Ragged(counts, offsets)).cpu(), want)
    assert want[700:703].tolist() == [-100] * 3


@pytest.mark.parametrize("name", BACKENDS)
def test_small_and_large_top_k_in_one_chunk(name, monkeypatch):
    backend, device = BACKENDS[name]
    monkeypatch.setattr(kernels, "backend_for", lambda *_: backend)
    logits = torch.randn(1, 9000, generator=torch.Generator().manual_seed(0))
    sizes = (3, 9000, 100, 1025)
    found, calls = computed([({"top_k": k}, logits) for k in sizes], device)
    assert calls == [4]
    for got, k in zip(found, sizes, strict=True):
        assert torch.equal(got["top_logits"], logits.topk(k).values)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", BACKENDS)
def test_pooling_keeps_nan_and_infinities(name, dtype):
    backend, device = BACKENDS[name]
    values = torch.tensor([-math.inf, -2, -0.5, 0, 1, math.inf, math.nan, -math.nan])
    logits = torch.cartesian_prod(values, values, values).T.repeat(1, 9).to(device, dtype)
    pooled = logits[:1].clone(memory_format=torch.contiguous_format)
    backend.pool(logits, Groups(*(torch.tensor([x], device=device) for x in (1, 3, 0))), pooled)
    torch.testing.assert_close(pooled[0], logits.amax(0), rtol=0, atol=0, equal_nan=True)


def test_a_small_request_never_depends_on_a_huge_buffer():
    logits = torch.empty(50, 151_936, device="meta")
    passes = plan.passes(segments_of([({"dense": True}, logits)] * 100 + [({"top_k": 5}, logits)]))
    assert sum(map(len, passes)) == 101
    assert 200 << 20 < max(own.array_bytes(own.head).sum() for own in passes) <= 256 << 20


def test_a_chunk_holds_a_bounded_number_of_values():
    logits = torch.zeros(7, 5)
    segments = segments_of([({"sample": 2**20}, logits)] * 5)
    budget = DEFAULT._replace(chunk=12 * 12 << 20)  # A drawn id takes 12 bytes.
    sizes = [chunk.stop - chunk.start for chunk in plan.chunks(segments, budget)]
    assert sizes == [11, 11, 11, 2]


@pytest.mark.parametrize("is_collective", [False, True])
def test_a_failure_ends_only_the_segment_that_causes_it(monkeypatch, is_collective):
    def failing(table, *rest, apply=views.apply_views):
        if 4 in table.top.counts:
            raise MemoryError
        return apply(table, *rest)

    monkeypatch.setattr(views, "apply_views", failing)
    monkeypatch.setattr(plan, "MAX_CHUNK_ROWS", 4)
    mix = [({"top_k": k, "max_pool": True}, torch.randn(3, 5)) for k in (1, 4, 5)]
    found, calls = computed(mix, is_collective=is_collective)
    assert isinstance(found[1], MemoryError)
    for i in (0, 2):
        torch.testing.assert_close(found[i], textbook(*mix[i], False))
    assert (calls == [4, 4, 1]) == is_collective  # Other ranks make exactly these calls.


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 1500, 64), (70, 513, 33)])
def test_the_tiled_product(shape, has_bias):
    rows, vocab, width = shape
    hidden, weight = torch.randn(width, rows).T, torch.randn(vocab, width)
    bias = torch.randn(vocab) if has_bias else None
    got = native.multiply(hidden, weight, bias, torch.full((rows, vocab), math.nan))
    torch.testing.assert_close(got, torch.nn.functional.linear(hidden, weight, bias))
