"""`vllm_logits.score`."""

import functools
import itertools
import os
import signal
import weakref

import pytest
from support.engines import asking, engine, generate, in_own_process
from support.models import VOCAB, tokens
from support.scoring import *  # noqa: F403
from support.scoring import check_pair

import vllm_logits
from vllm_logits.request import cost
from vllm_logits.scoring.plan import Plan


@pytest.fixture
def score(llm):
    return functools.partial(vllm_logits.score, llm)


@pytest.fixture
def prefilled(llm):
    return lambda: llm.collective_rpc("computed_tokens")[0]


def test_choices_keep_within_the_engines_limit_on_ids(llm, score, monkeypatch):
    settings = {"logits": {"max_ids_per_row": 3}}
    monkeypatch.setattr(llm.llm_engine.vllm_config, "additional_config", settings)
    assert [rows.target_ids.item() for rows in score(["Hi"] * 7, [[i] for i in range(7)])] == [
        *range(7)
    ]
    with pytest.raises(ValueError, match=r"(?s)this engine allows 3.*This was prompt 1"):
        score(["a", "b"], views=[{}, {"top_k": 4}])


def test_a_client_in_the_engines_place_is_pointed_to_its_own_method():
    with pytest.raises(ValueError, match=r"use Client\.score"):
        vllm_logits.score(vllm_logits.Client("http://localhost:1"), "Hi")


@pytest.mark.parametrize("in_process", [False, True])
@in_own_process
def test_the_call_after_ctrl_c_gives_right_rows(models, oracle, in_process):
    """In process, the signal comes once vLLM has entered a step's blocks in its prefix cache."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = str(int(not in_process))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    prompts, completions = [tokens(100, seed) for seed in range(9)], [[5, 6]] * 9
    with engine(models["llama"]) as llm:
        owner, name = llm.llm_engine, "step"
        if in_process:
            owner, name = llm.llm_engine.engine_core.engine_core.model_executor, "execute_model"
        method, count = getattr(owner, name), itertools.count()

        def interrupted(*args, **kwargs):
            if next(count) == 2:
                signal.raise_signal(signal.SIGINT)
            return method(*args, **kwargs)

        setattr(owner, name, interrupted)
        with pytest.raises(KeyboardInterrupt):
            vllm_logits.score(llm, prompts, completions)
        for rows, prompt in zip(vllm_logits.score(llm, prompts, completions), prompts, strict=True):
            check_pair(oracle, rows, prompt, [5, 6], {})
        assert len(generate(llm, [tokens(3)], asking({"output": {}}))) == 1


def test_windows_are_pooled_as_they_arrive(score, monkeypatch):
    vectors, most, receive = weakref.WeakValueDictionary(), [], Plan.receive

    def watched(plan, request, rows):
        vectors[len(most), "given"] = rows.pooled
        receive(plan, request, rows)
        if rows.pooled is not None:
            vectors[len(most), "kept"] = rows.pooled
        most.append(len(vectors))

    monkeypatch.setattr(Plan, "receive", watched)
    [rows] = score(tokens(2000), window=8, stride=8, max_pool=True)
    assert (len(most), rows.pooled.shape) == (250, (VOCAB,))
    assert max(most) <= 8


def test_results_that_memory_cannot_hold_are_refused_before_any_runs(score, prefilled, monkeypatch):
    monkeypatch.setattr(cost, "available_bytes", lambda: 40 << 20)
    before = prefilled()
    with pytest.raises(ValueError, match=r"dense needs 60\.4 MiB"):
        score([tokens(200)] * 300, dense=True)
    assert prefilled() == before
