"""A step's work does not grow with its requests or their views, nor its memory beyond results."""

import collections
import gc
import os
import sys
from pathlib import Path

import psutil
import pytest
import torch
from support.engines import asking, engine, generate, in_own_process, offering, only_on_fallback
from support.models import VOCAB, tokens
from support.operations import Counting

import vllm_logits
from vllm_logits.memory import return_freed_memory


def own_view(i, **more):
    ids = [(7 * i + j) % VOCAB for j in range(1 + i % 5)]
    return {"gather": ids, "top_k": 1 + i % 7, "temperature": 0.5 + i / 100} | more


@in_own_process
def test_the_operations_of_a_step(models, oracle):
    """Counts the whole of the runner's `sample`, in which all our work on the device is done."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"

    def counting(*args):
        with Counting() as operations:
            result = sample(*args)
        steps.append(operations.count)
        return result

    def operations(asks):
        """Returns the operation counts of the prefill step and the decode step of 128 requests."""
        steps.clear()
        llm.reset_prefix_cache()
        outputs = generate(llm, [tokens(2)] * 128, [asking(ask, max_tokens=2) for ask in asks])
        for output, ask in zip(outputs[::9], asks[::9], strict=True):
            oracle.check(output, ask or {})
        return torch.tensor(steps)

    def mix(different, **more):
        views = (own_view(i % different, **more) for i in range(128))
        return [{"prompt": view | {"max_pool": True}, "output": view} for view in views]

    steps = []
    with engine(models["llama"], max_num_seqs=128, max_num_batched_tokens=256) as llm:
        runner = llm.llm_engine.model_executor.driver_worker.worker.model_runner
        sample, runner.sample = runner.sample, counting
        plain, few, many = operations([None] * 128), operations(mix(4)), operations(mix(128))
        sampling = operations([{"output": own_view(i, sample=1 + i, seed=i)} for i in range(128)])
        without = operations([{"output": own_view(i)} for i in range(128)])
    print(plain, few, many, without, sampling)
    assert len(plain) == 2
    assert (plain < few).all()
    assert few.tolist() == many.tolist()
    assert ((without < sampling) & (sampling <= without + 60)).all()


def our_work(run):
    """Counts the calls and the lines of our Python code that `run` executes, by function.

    The CPU fallback stands in for vLLM's kernels, so it does not count.
    """
    package, counts = Path(vllm_logits.__file__).parent, collections.Counter()

    def trace(frame, event, _):
        file = Path(frame.f_code.co_filename)
        if file.is_relative_to(package) and not file.is_relative_to(package / "cpu"):
            counts[file.name, frame.f_code.co_qualname, event] += 1
            return trace

    sys.settrace(trace)
    try:
        run()
    finally:
        sys.settrace(None)
    return counts


@in_own_process
def test_a_decode_step_runs_the_same_python_for_8_and_for_256_requests(models, oracle):
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    everything = {"sample": 3, "max_pool": True, "dense": True}
    mixes = {
        "top-20": lambda i: {"output": {"top_k": 20}},
        "own views": lambda i: {"output": own_view(i), "prompt": {"start": -1}},
        "processed": lambda i: {"processed": own_view(i), "output": {"hidden": True}},
        "all options": lambda i: {"output": own_view(i, seed=i, **everything)} if i % 2 else None,
        "layers": lambda i: {"output": own_view(i, layers=[[1], [2, 1]][i % 2], lens=1 + i % 2)},
    }

    def work_of_a_step(asks):
        """Returns our work in the worker and the core, in the third of five steps."""
        core, steps = llm.llm_engine.engine_core.engine_core, []
        step, results = core.step_fn, []

        def traced():
            steps.append(our_work(lambda: results.append(step())))
            return results.pop()

        core.step_fn = traced
        outputs = generate(llm, [tokens(1)] * len(asks), [asking(x, max_tokens=5) for x in asks])
        core.step_fn = step
        oracle.check(outputs[-1], asks[-1])
        return steps[2]

    with engine(models["llama"], max_num_seqs=256, max_num_batched_tokens=256, **offering()) as llm:
        for name, ask in mixes.items():
            few, many = (work_of_a_step([*map(ask, range(count))]) for count in (8, 256))
            assert few["chunks.py", "compute", "call"], name
            assert few["carrier.py", "_message", "call"], name
            assert few == many, (name, few - many, many - few)
            assert bool(few["layers.py", "_pick", "call"]) == (name == "layers")


@pytest.fixture(scope="module")
def wide(models):
    with engine(models["wide"], max_num_seqs=64, max_num_batched_tokens=512) as llm:
        yield llm


@pytest.mark.parametrize(
    ("view", "array"),
    [({"sample": 2**20}, "sample_ids"), ({"gather": [5] * 2**20}, "gathered")],
    ids=["sample", "gather"],
)
def test_working_memory_at_the_limit_is_in_proportion_to_the_result(wide, view, array):
    generate(wide, [tokens(7)], asking({"prompt": view}, max_tokens=1))
    generate(wide, [tokens(1)], asking(None))  # vLLM keeps its last outputs until it has new ones.
    wide.collective_rpc("reset_peak_memory")
    [output] = generate(wide, [tokens(7)], asking({"prompt": view}, max_tokens=1))
    result, chunk = getattr(output.prompt_logits, array).nbytes, 7 * 50_000 * 4
    assert result == 28 << 20
    assert result <= wide.collective_rpc("peak_memory")[0] <= 3 * result + chunk


def held_bytes():
    gc.collect()
    return_freed_memory()
    return psutil.Process().memory_info().rss


@only_on_fallback
@pytest.mark.parametrize(
    ("length", "count", "array"), [(8, 60, "dense"), (8, 60, "entropy"), (200, 2, "entropy")]
)
def test_what_is_kept_of_a_batch_holds_none_of_the_rest(wide, length, count, array):
    def keep_one():
        params = asking({"prompt": {"dense": True}}, max_tokens=1)
        outputs = generate(wide, [tokens(length, seed) for seed in range(count)], params)
        kept.append(getattr(outputs[-1].prompt_logits, array))
        # vLLM keeps its last outputs alive until the next request.
        generate(wide, [tokens(1)], asking(None))

    kept = []
    for _ in range(3):
        keep_one()
    size, before = kept[0].nbytes, held_bytes()
    kept.clear()
    assert before - held_bytes() <= 3 * (2 * size + (1 << 20))
