"""Runs a worker's step on meta tensors, to check how it would behave on a GPU.

Any synchronisation with the device raises, and each allocation is counted. Kernels do not run, but
record the specialisations that Triton would compile.
"""

import contextlib
import functools
import types

import numpy as np
import pytest
import torch
from support.devices import LateStream, Launches, Peak

from vllm_logits import View
from vllm_logits.compute import budget, kernels
from vllm_logits.compute.device import Workspace
from vllm_logits.compute.kernels import cuda, reference, triton_kernels
from vllm_logits.compute.segments import Segments
from vllm_logits.compute.staging import Staging
from vllm_logits.plugin.worker import step as step_module
from vllm_logits.plugin.worker import warmup
from vllm_logits.plugin.worker.layer_taps import StepLayers
from vllm_logits.plugin.worker.norm_reader import NormModule
from vllm_logits.plugin.worker.selection import SelectedRows
from vllm_logits.request.columns import Column, HeadShape
from vllm_logits.request.settings import Settings
from vllm_logits.request.spec import ViewSpec

META, WIDTH, DTYPE = torch.device("meta"), 64, torch.bfloat16
REQUESTS, PROMPT_ROWS, DRAFTS = 100, 6, 2
NARROW, SMALL = Settings(allowed_views=["top_k", "gather"]), Settings(max_gpu_bytes=256 << 20)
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
    """Returns the kernels compiled so far. Their self-test runs, and its failure is ignored."""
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


class MetaWorker:
    """A simulated worker, whose LM head is padded and has a soft cap."""

    def __init__(self, vocab_size, settings=None):
        settings = settings or Settings()
        self.vocab_size, self.stream = vocab_size, LateStream()
        self.weight = torch.empty(vocab_size + -vocab_size % 64, WIDTH, dtype=DTYPE, device=META)
        self.shape = HeadShape(Column(DTYPE, (WIDTH,)), Column(DTYPE, (vocab_size,)))
        self.reserved = functools.partial(budget.needed_bytes, settings, self.shape.logits)
        self.budget = budget.Budget.of(settings)
        self.workspace = Workspace(Staging(self.stream, self.budget.in_transit))

    def head(self, hidden):
        return ((hidden @ self.weight.T)[:, : self.vocab_size] / 30).tanh() * 30

    def run(self, view, requests=REQUESTS):
        """Runs a step in which all but one request want this view. Returns our peak memory."""
        hidden = torch.empty(requests * PROMPT_ROWS, WIDTH, dtype=DTYPE, device=META)
        ids = torch.empty(len(hidden), dtype=torch.int64, device=META)
        batch = types.SimpleNamespace(query_start_loc=ids, cu_num_logits=ids, positions=ids)
        batch.logits_indices = ids[: requests * (1 + DRAFTS)]
        sampled = self.head(hidden[batch.logits_indices])
        state = types.SimpleNamespace(budget=self.budget, workspace=self.workspace)
        # With `is_mirrored`, a step raises its errors instead of failing single requests.
        vars(state).update(is_output_rank=True, is_mirrored=True, is_tensor_parallel=False)
        sources = ("prompt", "output", "processed")
        selected = [self._segments(source, view, requests) for source in sources]

        def head(rows):  # A second run on the sampled rows takes the memory that vLLM's had.
            return sampled if len(rows) == len(sampled) else self.head(rows)

        ones = torch.empty(WIDTH, device=META)
        norm = NormModule(torch.nn.RMSNorm(WIDTH, 1e-6, device=META), 1, True, 399, ones)
        layers = StepLayers(dict.fromkeys(range(400), hidden), norm)
        step = step_module.Step(state, selected, batch, hidden, head, None, layers)
        with Peak() as memory:
            step.on_raw_logits(sampled)
            for piece in sampled.split(60 * (1 + DRAFTS)):  # vLLM verifies drafts in groups.
                count = len(piece) // (1 + DRAFTS)
                step.on_processed_logits(piece, ids[: len(piece)].view(count, -1), ids[:count])
            packets = step.finish(ids.view(-1, 3), ids)
        segments = [each for packet in packets.packets for each in packet.header.request_ids]
        assert (len(segments), packets.failures) == (3 * requests, {})
        return memory.peak

    def _segments(self, source, view, requests):
        count = PROMPT_ROWS if source == "prompt" else 1 + DRAFTS
        dtype = torch.float32 if source == "processed" else DTYPE
        shape = self.shape._replace(logits=Column(dtype, (self.vocab_size,)))
        spec = functools.partial(ViewSpec.of, positions=range(count), vocab_size=self.vocab_size)
        if source == "processed":
            view = {name: value for name, value in view.items() if name not in ("layers", "lens")}
        specs = [spec(View(**view))] * (requests - 1) + [spec(View())]
        is_generated = source != "prompt"
        request = types.SimpleNamespace(prompt_targets=lambda *_: np.zeros(count, np.int64))
        return SelectedRows(
            **vars(Segments.whole(specs, shape, is_generated)),
            part=source,
            source=source,
            is_generated=is_generated,
            batch_indices=np.arange(requests),
            begins=np.zeros(requests, np.int64),
            request_ids=np.full(requests, "request", object),
            requests=np.full(requests, request, object),
            prompt_lens=np.full(requests, count),
        )


@pytest.fixture
def no_results(monkeypatch):
    """Skips the copy to host memory, which would write gigabytes of results."""
    monkeypatch.setattr(Staging, "_move", lambda *_: None)


@pytest.mark.parametrize("lens", [None, 3])
def test_layers_wait_for_nothing_and_fit_what_was_reserved(compiled, no_results, lens):
    step = MetaWorker(512, Settings(layers="all", allowed_views=["layers"]))
    peak = step.run({"layers": range(400), "lens": lens, "dtype": "float32"})
    without_the_setting = MetaWorker(512, Settings(allowed_views=["layers"]))
    assert without_the_setting.reserved(300) - step.budget.in_transit < peak <= step.reserved(300)


@pytest.mark.slow
@pytest.mark.parametrize("backend", [cuda, reference], ids=["triton", "torch"])
@pytest.mark.parametrize("settings", [Settings(), NARROW, SMALL], ids=["all", "narrow", "small"])
def test_no_allowed_view_needs_more_than_was_reserved(
    compiled, no_results, monkeypatch, backend, settings
):
    monkeypatch.setattr(kernels, "backend_for", lambda *_: backend)
    step, tried = MetaWorker(151_665, settings), 0
    for view in VIEWS:
        try:
            settings.check_view(View(**view))
        except ValueError:
            continue
        peak = step.run(view, 4 if view.get("sample", 0) > 9 else REQUESTS)
        assert 0 < peak <= step.reserved(REQUESTS * (1 + DRAFTS)), list(view)
        tried += 1
    assert tried == (3 if settings is NARROW else len(VIEWS))


@pytest.mark.slow
def test_the_largest_steps_fit_in_1_gib(compiled, no_results):
    step = MetaWorker(262_144)
    for view in ({"top_k": 20}, VIEWS[-1]):
        assert step.run(view, requests=1024) <= step.reserved(1024 * (1 + DRAFTS)) == 1 << 30


def test_narrower_settings_reserve_less():
    usual, narrow, small = (
        MetaWorker(151_665, x).reserved(256) for x in (Settings(), NARROW, SMALL)
    )
    assert small == 256 << 20 < narrow < usual


@pytest.mark.slow
@pytest.mark.parametrize("vocab_size", [50_257, 65_536])
def test_nothing_compiles_after_the_warm_up(compiled, no_results, vocab_size):
    step = MetaWorker(vocab_size)
    warmup.compile_kernels(DTYPE, vocab_size, META, Settings())
    before = set(compiled)
    for view in [*VIEWS, {"top_k": 100}, {"top_k": 500}]:
        step.run(view)
    assert compiled == before
    assert sum(key[0] == "select" for key in before) == 8


@pytest.mark.slow
@pytest.mark.parametrize("backend", [cuda, reference], ids=["triton", "torch"])
def test_a_step_does_not_wait_for_the_device(compiled, monkeypatch, backend):
    monkeypatch.setattr(kernels, "backend_for", lambda *_: backend)
    for view in (x for x in VIEWS if x.get("top_k", 0) <= 4000):
        (step := MetaWorker(4001)).run(view, requests=5)
        assert (step.stream.waits, bool(step.stream.queued)) == (0, True)
    step.workspace.staging = None  # Without staging the copies synchronise, which must raise.
    with pytest.raises(NotImplementedError, match="meta"):
        step.run({}, requests=5)
