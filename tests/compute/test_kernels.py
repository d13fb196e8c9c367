"""Tests every backend of the reduction against the reference in float64. It needs no vLLM."""

import functools
import math
import threading

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_logits import kernels
from vllm_logits.compute.kernels import cuda, native, reduce_uniform, reference

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
GPU = "cuda" if torch.cuda.is_available() else "cpu"
REDUCERS = {
    name: ("cpu", functools.partial(native.reduce, instruction_set=name))
    for name in native.instruction_sets()
}
REDUCERS |= {"torch": ("cpu", reference.reduce), "triton": (GPU, cuda.reduce)}
if torch.cuda.is_available():
    REDUCERS["torch on cuda"] = ("cuda", reference.reduce)
PATHS = {
    name: (device, functools.partial(reduce_uniform, reduce))
    for name, (device, reduce) in REDUCERS.items()
}
IN_FLOAT64 = functools.partial(reference.reduce, precision=torch.float64)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")  # numpy warns about NaN.
every_path = pytest.mark.parametrize(
    "path", [pytest.param(x, marks=pytest.mark.slow) if x == "triton" else x for x in PATHS]
)
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
seeded = settings(max_examples=120, derandomize=True, deadline=None, database=None)


@pytest.fixture(autouse=True, scope="module")
def several_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def assert_exact(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0, equal_nan=True)


def check(path, logits, targets, top_k, temperature=1.0):
    device, kernel = PATHS[path]
    got = kernel(logits.to(device), targets.to(device), top_k, temperature)
    want = reduce_uniform(IN_FLOAT64, logits, targets, top_k, temperature)
    assert got.arrays().keys() == want.arrays().keys()
    for name, expected in want.arrays().items():
        if name in ("logsumexp", "entropy", "tail_logprobs"):
            assert getattr(got, name).dtype == torch.float32
            torch.testing.assert_close(
                getattr(got, name).cpu().double(), expected, rtol=1e-6, atol=3e-6, equal_nan=True
            )
        else:
            assert_exact(getattr(got, name), expected)


@st.composite
def problems(draw, dtype):
    rows = draw(st.integers(0, 4))
    vocab = draw(st.integers(1, 200) | st.integers(200, 5000))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**31)))
    logits = torch.randn(rows, vocab, generator=generator) * draw(st.sampled_from([1e-6, 1, 30]))
    logits += draw(st.sampled_from([0, 0, -100, 1000]))
    shape = draw(st.sampled_from(["random", "ties", "rising", "falling"]))
    if shape == "ties":
        logits = logits.round()
    elif shape != "random":
        logits = logits.sort(descending=shape == "falling").values
    specials = st.sampled_from([-math.inf, -math.inf, math.inf, math.nan, -math.nan, 0.0, -0.0])
    for value in draw(st.lists(specials, max_size=2)):
        share = draw(st.sampled_from([0.002, 0.3, 0.99, 1]))
        logits[torch.rand(rows, vocab, generator=generator) < share] = value
    logits = logits.to(dtype)
    layout = draw(st.sampled_from(["packed", "padded", "transposed", "repeated"]))
    if layout == "padded":
        logits = torch.nn.functional.pad(logits, (3, 4), value=math.nan)[:, 3:-4]
    elif layout == "transposed":
        logits = logits.T.contiguous().T
    elif layout == "repeated" and rows:
        logits = logits[:1].expand(rows, vocab)
    target = st.integers(0, vocab - 1) | st.sampled_from([-100, vocab - 1])
    targets = torch.tensor([draw(target) for _ in range(rows)], dtype=torch.int64)
    top_k = draw(st.integers(0, min(vocab, 20)) | st.integers(0, vocab) | st.just(vocab))
    return logits, targets, top_k, draw(st.sampled_from([1.0, 0.01, 0.7, 2.0, 50.0]))


@every_path
@every_dtype
@seeded
@given(data=st.data())
def test_each_path_matches_the_reference_in_float64(path, dtype, data):
    check(path, *data.draw(problems(dtype)))


@every_dtype
@seeded
@given(data=st.data())
def test_the_reference_matches_the_textbook(dtype, data):
    logits, targets, top_k, temperature = data.draw(problems(dtype))
    got = reduce_uniform(IN_FLOAT64, logits, targets, top_k, temperature)
    scaled = logits.double() / temperature
    torch.testing.assert_close(got.logsumexp, scaled.logsumexp(1), equal_nan=True)
    entropy = torch.special.entr(scaled.softmax(1)).sum(1)
    torch.testing.assert_close(got.entropy, entropy, equal_nan=True)
    for r, row in enumerate(logits.tolist()):
        target = row[targets[r]] if targets[r] >= 0 else math.nan
        assert_exact(got.target_logits[r], torch.tensor(target))
        assert got.target_ranks[r] == sum(x >= target for x in row)
        keys = [(0, 0) if math.isnan(x) else (1, -x) for x in row]
        if top_k:
            assert got.top_ids[r].tolist() == sorted(range(len(row)), key=keys.__getitem__)[:top_k]
    if top_k:
        tail = scaled.scatter(1, got.top_ids.long(), -math.inf).logsumexp(1) - scaled.logsumexp(1)
        tail[~scaled.logsumexp(1).isfinite()] = math.nan
        torch.testing.assert_close(got.tail_logprobs, tail, equal_nan=True)


@every_path
@every_dtype
def test_a_real_vocabulary_over_several_threads(path, dtype):
    generator = torch.Generator().manual_seed(0)
    logits = (torch.randn(9, 151_936, generator=generator) * 3).to(dtype)
    logits[0] = 0
    logits[1, 50:] = -math.inf
    check(path, logits, torch.randint(151_936, (9,), generator=generator), 128)


@every_path
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_every_16_bit_value_is_read_exactly(path, dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    device, kernel = PATHS[path]
    if (path, device) == ("triton", "cpu"):  # The interpreter is too slow for 65,536 rows.
        values = values[torch.cat([torch.arange(0, 2**16, 509), torch.arange(2**15, 2**15 + 3)])]
    targets = torch.zeros(len(values), dtype=torch.int64, device=device)
    got = kernel(values[:, None].to(device), targets, 0, 1.0)
    assert_exact(got.target_logits, values.float())


@every_path
def test_one_allowed_token_has_no_entropy_at_all(path):
    device, kernel = PATHS[path]
    logits = torch.full((1, 1000), -math.inf, device=device)
    logits[0, 7] = 2.5
    got = kernel(logits, torch.tensor([7], device=device), 3, 1.0)
    assert (got.entropy.item(), got.logsumexp.item()) == (0, 2.5)
    assert got.top_ids.tolist() == [[7, 0, 1]]


@every_path
@pytest.mark.parametrize("gap", [5, 40, 300, 20_000])
def test_a_tail_is_exact_however_far_below_the_top_k_it_lies(path, gap):
    device, kernel = PATHS[path]
    logits = torch.full((1, 9003), -float(gap), device=device)
    logits[0, [3, 4500, 9002]] = 0
    got = kernel(logits, torch.tensor([0], device=device), 3, 0.5)
    expected = math.log(9000) - 2 * gap - math.log(3 + 9000 * math.exp(-2 * gap))
    assert got.tail_logprobs.item() == pytest.approx(expected, rel=1e-6, abs=1e-6)


def test_concurrent_calls_do_not_share_state():
    inputs = torch.randn(4, 16, 50_000, generator=torch.Generator().manual_seed(0))
    results = {}
    threads = [
        threading.Thread(target=lambda i=i: results.update({i: kernels.reduce(inputs[i], None, 9)}))
        for i in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for i in range(4):
        assert_exact(results[i].top_logits, inputs[i].topk(9).values)


def test_lists_and_tensors_that_need_gradients_are_accepted():
    got = kernels.reduce(torch.eye(2, requires_grad=True), [1, -100], top_k=1)
    assert got.top_ids.tolist() == [[0], [1]]
    assert got.target_ranks.tolist() == [2, 0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"logits": [[1.0]]}, "logits must be a torch tensor"),
        ({"logits": torch.zeros(5)}, "logits must be of shape"),
        ({"logits": torch.zeros(2, 5, dtype=torch.int32)}, "logits must be of dtype"),
        ({"target_ids": [0]}, r"target_ids must be of shape \[2\]"),
        ({"target_ids": [0.0, 1.0]}, "target_ids must be integers"),
        ({"target_ids": [0, 5]}, "from 0 to 4, or -100, not 5"),
        ({"target_ids": [0, -1]}, "from 0 to 4, or -100, not -1"),
        ({"top_k": 6}, "top_k must be an integer from 0 to 5"),
        ({"temperature": 0}, "temperature must be a number"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        kernels.reduce(**{"logits": torch.zeros(2, 5), "target_ids": [0, 1]} | change)
