"""Real engines for tests. They are forked from the test process, which makes them quick."""

import contextlib
import functools
import json
import multiprocessing
import os
import traceback

import pytest
import torch
from vllm import LLM, SamplingParams
from vllm.tokenizers import cached_get_tokenizer

from support.marking import starts_engine
from vllm_logits.plugin.compat import versions

VLLM = versions.installed()
HAS_NGRAM = VLLM >= (0, 32)  # In 0.31, n-gram speculation selects the V1 model runner.
ON_FALLBACK = os.environ.get("LOGITS_DEVICE") == "cpu"
DEFAULTS = {
    "dtype": "float32",
    "max_model_len": 256,
    "max_num_seqs": 16,
    "max_num_batched_tokens": 16,
    "block_size": 16,
    "worker_extension_cls": "support.probes.Probes",
    "gpu_memory_utilization": 0.2,
    "use_tqdm_on_load": False,
}
FIRST_LAYER = int(VLLM < (0, 35))
only_on_fallback = pytest.mark.skipif(not ON_FALLBACK, reason="tests the CPU fallback")
needs_two_ranks = pytest.mark.skipif(
    not ON_FALLBACK and torch.cuda.device_count() < 2, reason="needs two GPUs"
)


@starts_engine
@contextlib.contextmanager
def engine(model, **options):
    """Yields an `LLM` with `DEFAULTS` and `options`, and shuts it down afterwards."""
    llm = LLM(model, **DEFAULTS | options)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
        # An engine for prompt_embeds adds a token to its tokenizer, which vLLM caches.
        cached_get_tokenizer.cache_clear()


def offering(layers="all", **settings):
    """Returns the options of an engine with the setting `layers`."""
    return {"additional_config": {"logits": {"layers": layers} | settings}}


def flags(options):
    """Yields the command-line flags for a dict of engine options."""
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        else:
            yield from (f"--{flag}", json.dumps(value) if isinstance(value, dict) else str(value))


def asking(ask, extra=None, **options):
    """Returns sampling parameters with the logits options `ask`, by default for 4 greedy tokens."""
    defaults = {"max_tokens": 4, "temperature": 0, "ignore_eos": True}
    return SamplingParams(extra_args={"logits": ask, **(extra or {})}, **defaults | options)


def generate(llm, prompts, params, **options):
    prompts = [{"prompt_token_ids": p} if isinstance(p, list) else p for p in prompts]
    return llm.generate(prompts, params, use_tqdm=False, **options)


def in_own_process(test):
    """Runs a test in a forked process, for one whose changes to its process cannot be undone.

    An in-process engine makes such changes.
    """

    @functools.wraps(test)
    def forked(*args, **kwargs):
        def run():
            try:
                test(*args, **kwargs)
                sender.send(None)
            except BaseException:
                sender.send(traceback.format_exc())

        receiver, sender = multiprocessing.Pipe(duplex=False)
        child = multiprocessing.get_context("fork").Process(target=run)
        child.start()
        sender.close()
        try:
            assert receiver.poll(600), "the test did not finish"
            if failure := receiver.recv():
                pytest.fail(failure, pytrace=False)
        finally:
            child.join(10)
            child.kill()

    return forked
