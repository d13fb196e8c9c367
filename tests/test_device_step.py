"""A worker's step as a GPU would run it, on tensors that have no values.

Whatever would wait for the device raises, each allocation is counted, and kernels only say what
Triton would compile them for.
"""

import contextlib
import functools
import types

import numpy as np
import pytest
import torch
from support.devices import LateStream, Launches, Peak

from vllm_logits import View
from vllm_logits.compute import chunks, kernels, plan, warmup
from vllm_logits.compute.device import Workspace
from vllm_logits.compute.kernels import cuda, reference, triton_kernels
from vllm_logits.compute.projection import Projection
from vllm_logits.compute.staging import Staging
from vllm_logits.plugin.batch_rows import BatchRows
from vllm_logits.plugin.selection import SelectedRows
from vllm_logits.plugin.taps import Taps
from vllm_logits.request.columns import Column, HeadShape
from vllm_logits.request.settings import Settings
from vllm_logits.request.spec import ViewSpec

META, WIDTH, DTYPE = torch.device("meta"), 64, torch.bfloat16
LIMITS = warmup.StepLimits(tokens=600, requests=100, drafts=2)
NARROW = Settings(allowed_views=["top_k", "gather"])
VIEWS = [
    {},
    {"hidden": True, "dtype": "float32"},
    {"top_k": 20},
    {"top_k": 256, "gather": list(range(256)), "dtype": "float32"},
    {"top_k": 1000},
    {"top_k": 4000},
    {"top_k": 50_000},
    {"gather": [1] * 50_000, "dtype": "float32"},
    {"sample": 40_000},
    {"dense": True, "dtype": "float32"},
    {"max_pool": True, "dtype": "float16"},
    {"dense": True, "top_k": 2048, "sample": 9, "max_pool": True, "dtype": "float32"},
]


@pytest.fixture
def compiled(monkeypatch):
    """The kernels that have been compiled so far. Their check runs, though it cannot pass."""
    seen, check = set(), cuda._check
    for name in ("sweep", "finish", "select", "pick", "descend", "raise_peaks"):
        monkeypatch.setattr(
            triton_kernels, name, Launches(name, getattr(triton_kernels, name), seen)
        )

    def lenient(device, *rest):
        with contextlib.suppress(ArithmeticError):
            check(torch.device("cpu"), *rest)

    monkeypatch.setattr(cuda, "_check", lenient)
    monkeypatch.setattr(cuda, "_verdicts", {})
    monkeypatch.setattr(kernels, "backend_for", lambda *_: cuda)
    return seen


class Step:
    """With a head that is padded and has a soft cap."""

    def __init__(self, vocab_size):
        self.vocab_size, self.stream = vocab_size, LateStream()
        self.weight = torch.empty(vocab_size + -vocab_size % 64, WIDTH, dtype=DTYPE, device=META)
        self.hidden = torch.empty(LIMITS.tokens, WIDTH, dtype=DTYPE, device=META)
        self.shape = HeadShape(Column.of(self.hidden), Column(DTYPE, (vocab_size,)))
        self.workspace = Workspace(Staging(self.stream))
        self.sampled = self.head(self.hidden[: LIMITS.sampled_rows])

    def head(self, hidden):
        return ((hidden @ self.weight.T)[:, : self.vocab_size] / 30).tanh() * 30

    def rehearse(self, settings):
        """The bytes that are held through vLLM's sampler, and the peak on top of those."""
        size = warmup.held_bytes(LIMITS, self.shape.logits, settings)
        held = torch.empty(size, dtype=torch.uint8, device=META)
        with Peak() as memory:
            warmup.rehearse(
                self.head, self.hidden, self.shape, held, LIMITS, settings, self.workspace
            )
        return size, memory.peak + warmup.bytes_of_values(self.vocab_size, settings)

    def run(self, view, requests=LIMITS.requests):
        """All but one request ask for this view of every part. Returns both peaks, as above."""
        ids = torch.empty(LIMITS.tokens, dtype=torch.int64, device=META)
        names = ("query_start_loc", "cu_num_logits", "logits_indices", "positions")
        batch = types.SimpleNamespace(**dict.fromkeys(names, ids))
        passes = [
            BatchRows(source, segments, batch, self.hidden)
            for source in ("prompt", "output", "processed")
            for segments in plan.passes(self._segments(source, view, requests))
        ]
        taps = Taps([each for each in passes if plan.needs_head(each.segments)], self.workspace)
        with Peak() as memory:
            taps._keep_raw(lambda: self.sampled)
            for piece in self.sampled.split(200):  # as when drafts are verified in pieces
                taps.keep_processed(piece, lambda rows, _: rows.masked_fill(rows < 0, -torch.inf))
            sampling = memory.peak
            for rows in passes:
                rows.sampled = ids.view(-1, 3), ids
                if rows.source == "prompt":
                    rows.project = Projection(self.head, self.vocab_size, self.workspace)
                assert chunks.compute(rows.segments, rows, self.workspace, _raise) is not None
                rows.kept = None
        return sampling, memory.peak

    def _segments(self, source, view, requests):
        count = LIMITS.tokens // LIMITS.requests if source == "prompt" else 1 + LIMITS.drafts
        dtype = torch.float32 if source == "processed" else DTYPE
        shape = self.shape._replace(logits=Column(dtype, (self.vocab_size,)))
        request = types.SimpleNamespace(prompt_len=count, prompt_targets=np.zeros(count, np.int64))
        spec = functools.partial(ViewSpec.of, positions=range(count), vocab_size=self.vocab_size)
        specs = [spec(View(**view))] * (requests - 1) + [spec(View())]
        is_generated = source != "prompt"
        rest = (shape, 0, count, is_generated, request, source, is_generated)
        return [SelectedRows(own, *rest, i, np.arange(count)) for i, own in enumerate(specs)]


def _raise(index, error):
    raise error


@pytest.fixture
def no_results(monkeypatch):
    """Gigabytes of results would be written to the host's memory."""
    monkeypatch.setattr(Staging, "send", lambda self, source, _: source.contiguous())


@pytest.mark.parametrize("backend", [cuda, reference], ids=["triton", "torch"])
@pytest.mark.parametrize("settings", [Settings(), NARROW], ids=["all", "narrow"])
def test_no_allowed_view_needs_more_than_was_set_aside(
    compiled, no_results, monkeypatch, backend, settings
):
    monkeypatch.setattr(kernels, "backend_for", lambda *_: backend)
    step, tried = Step(151_665), 0
    held, chunk = step.rehearse(settings)
    for view in VIEWS:
        try:
            settings.check_view(View(**view))
        except ValueError:
            continue
        sampling, whole = step.run(view, 4 if view.get("sample", 0) > 9 else LIMITS.requests)
        assert 0 < sampling <= held, list(view)
        assert whole <= held + chunk, list(view)
        tried += 1
    assert tried == (3 if settings is NARROW else len(VIEWS))


def test_fewer_views_set_less_aside(compiled, no_results):
    step = Step(151_665)
    assert sum(step.rehearse(NARROW)) < 0.6 * sum(step.rehearse(Settings()))


@pytest.mark.parametrize("vocab_size", [50_257, 65_536])
def test_nothing_compiles_after_the_start(compiled, no_results, vocab_size):
    step = Step(vocab_size)
    warmup.compile_kernels(step.shape.logits, META, Settings())
    before = set(compiled)
    for view in [*VIEWS, {"top_k": 100}, {"top_k": 500}]:
        step.run(view)
    assert compiled == before
    assert sum(key[0] == "select" for key in before) == 8


@pytest.mark.parametrize("backend", [cuda, reference], ids=["triton", "torch"])
def test_a_step_does_not_wait_for_the_device(compiled, monkeypatch, backend):
    monkeypatch.setattr(kernels, "backend_for", lambda *_: backend)
    for view in (x for x in VIEWS if x.get("top_k", 0) <= 4000):
        (step := Step(4001)).run(view, requests=5)
        assert (step.stream.waits, bool(step.stream.queued)) == (0, True)
    step.workspace.staging = None  # with which the copies themselves would wait
    with pytest.raises(NotImplementedError, match="meta"):
        step.run({}, requests=5)
