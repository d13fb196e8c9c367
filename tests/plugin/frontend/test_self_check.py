"""An engine on an untested device or vLLM checks a few rows before it serves any."""

import asyncio
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from support.engines import asking, engine, generate
from support.models import tokens
from support.streams import async_engine

from vllm_logits.plugin.errors import failure
from vllm_logits.plugin.frontend import probe, self_check
from vllm_logits.protocol.errors import Code

ASK = {"prompt": {"top_k": 3}, "output": {"top_k": 3}}


@pytest.fixture
def verdicts(monkeypatch):
    found, compare = [], probe.mismatch
    monkeypatch.setattr(self_check, "is_tested", lambda: False)
    monkeypatch.setattr(
        probe, "mismatch", lambda *given: found.append(compare(*given)) or found[-1]
    )
    return found


@pytest.fixture(scope="module")
def own_engine(models):
    with engine(models["llama"], enforce_eager=True) as llm:
        yield llm


@pytest.fixture
def unchecked(own_engine, verdicts):
    vars(own_engine.llm_engine).pop(self_check._VERDICT, None)
    yield own_engine
    own_engine.collective_rpc("corrupt", args=(None,))


def test_it_runs_once_and_only_when_logits_are_asked_for(unchecked, verdicts, oracle):
    generate(unchecked, [tokens(5)], asking(None))
    assert verdicts == []
    for _ in range(2):
        plain, asked = generate(unchecked, [tokens(5)] * 2, [asking(None), asking(ASK)])
        oracle.check(plain, {})
        oracle.check(asked, ASK)
    assert verdicts == [None]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("prompt rows", "prompt row 0 is .* off vLLM's own"),
        ("sampled rows", "output row 0 is .* off vLLM's own"),
        ("unseeded rows", "output row 0 changes when the request has no seed"),
        ("processed rows", "processed rows do not follow from the output rows"),
        ("logsumexp", "logsumexp of our output rows"),
    ],
)
def test_a_mismatch_refuses_logits_and_nothing_else(unchecked, verdicts, fault, cause):
    [before] = generate(unchecked, [tokens(5)], asking(None))
    unchecked.collective_rpc("corrupt", args=(fault,))
    for _ in range(2):
        with pytest.raises(ValueError, match=f"failed its check: .*{cause}"):
            generate(unchecked, [tokens(5)] * 2, [asking(None), asking(ASK)])
        [after] = generate(unchecked, [tokens(5)], asking(None))
        assert after.outputs[0].token_ids == before.outputs[0].token_ids
    assert len(verdicts) == 1


def test_requests_that_are_running_lose_no_output(unchecked, oracle):
    core, finished = unchecked.llm_engine, {}
    core.add_request("plain", {"prompt_token_ids": tokens(5)}, asking(None, max_tokens=1))
    core.add_request("asks", {"prompt_token_ids": tokens(5)}, asking(ASK))
    while core.has_unfinished_requests():
        finished |= {each.request_id: each for each in core.step() if each.finished}
    assert finished.keys() == {"plain", "asks"}
    oracle.check(finished["asks"], ASK)


def test_a_paused_engine_says_that_it_cannot_check(unchecked):
    unchecked.sleep(level=0)
    try:
        with pytest.raises(ValueError, match="a sleeping engine cannot run"):
            generate(unchecked, [tokens(5)], asking(ASK))
    finally:
        unchecked.wake_up()


def test_a_server_checks_once_for_all_that_arrive_together(models, oracle, verdicts):
    async def together(streams):
        reads = [streams.read(tokens(5), asking(ask)) for ask in (ASK, None, ASK, ASK)]
        return await asyncio.gather(*reads, return_exceptions=True)

    options = {"dtype": "bfloat16", "logprobs_mode": "raw_logits"}
    settings = {"logits": {"allowed_views": ["top_k"], "max_ids_per_row": 3}}
    with async_engine(models["granite"], **options, additional_config=settings) as streams:
        *_, outputs = streams.run(together(streams))
        assert (outputs[-1].prompt_logits.top_logits.dtype, verdicts) == (torch.bfloat16, [None])
        del vars(streams.llm)[self_check._VERDICT]
        streams.probe("corrupt", "prompt rows")
        first, plain, *others = streams.run(together(streams))
    assert all("failed its check" in str(error) for error in (first, *others))
    assert (plain[-1].finished, len(verdicts)) == (True, 2)


def test_only_the_code_of_an_error_excuses_a_probe():
    def check_with(message):
        async def generate(*_):
            raise RuntimeError(message)
            yield

        config = SimpleNamespace(additional_config={})
        engine = SimpleNamespace(generate=generate, vllm_config=config)
        return asyncio.run(self_check._probe_async(engine))

    with mock.patch.object(self_check, "_requests", return_value=[(None, None)]):
        check_with(failure("in any words", Code.NO_PROCESSED_ROWS))
        with pytest.raises(RuntimeError):
            check_with(failure("this model's sampler does not show the logits that it draws from"))


@pytest.mark.wide
@pytest.mark.parametrize(
    "options",
    [
        {"kv_sharing_fast_prefill": True},
        {"logprobs_mode": "processed_logprobs", "max_logprobs": 0, "max_model_len": 8},
        {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}},
        {"tensor_parallel_size": 2, "dtype": "bfloat16"},
        {"load_format": "dummy"},
        {"return_sampling_mask": True, "logprobs_mode": "processed_logprobs"},
    ],
)
def test_it_passes_in_other_modes(models, verdicts, options):
    with engine(models["gemma2"], **options) as llm:
        generate(llm, [tokens(3)], asking({"output": {}}, temperature=1, top_k=5))
    assert verdicts == [None]
