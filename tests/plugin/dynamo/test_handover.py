"""Cases that real workers cannot produce on demand, or only with NIXL. The engine is a mock."""

import asyncio
from unittest import mock

import pytest
from dynamo.llm.exceptions import InvalidArgument
from support.dynamo import nvext
from vllm import CompletionOutput, EngineArgs, RequestOutput, SamplingParams
from vllm.sampling_params import RequestOutputKind

from vllm_logits.plugin.dynamo import handlers
from vllm_logits.plugin.serving import limits

STATE = {"do_remote_prefill": True, "remote_block_ids": [1]}


def run(role, models, ask, finish_reason, kind=RequestOutputKind.DELTA, **fields):
    """Runs one request through `role`. Returns the engine, and the chunks or the error's text."""
    engine = mock.AsyncMock()
    engine.vllm_config = EngineArgs(models["llama"], max_model_len=64).create_engine_config()

    async def generate(*_):
        completion = CompletionOutput(0, "", [], None, None, finish_reason=finish_reason)
        yield RequestOutput("id", None, [1, 2], None, [completion], finished=True)

    async def stock(*_):
        if finish_reason.startswith("error"):  # Dynamo refuses bad prompt embeddings like this.
            yield {"finish_reason": finish_reason, "token_ids": []}
            return
        async for _ in handlers.intercept(generate, engine, {"prompt_token_ids": [1, 2]}, params):
            yield {"index": 0, "token_ids": []}

    async def chunks():
        return [each async for each in role(stock, mock.Mock(engine_client=engine), request, 0, "")]

    params, extension = SamplingParams(output_kind=kind), nvext(ask)
    request = {"annotations": extension["annotations"], "nvext": extension} | fields
    request |= {"sampling_options": {}, "stop_conditions": {}}
    try:
        return engine, asyncio.run(chunks())
    except InvalidArgument as refusal:
        return engine, str(refusal)
    finally:
        assert limits.BUDGET._reserved == 0


def test_an_aborted_prefill_hands_nothing_over(models):
    _, refusal = run(handlers.prefill, models, {"prompt": {}}, "abort")
    assert "aborted the request" in refusal
    assert refusal.endswith("status 503]")


def test_outputs_that_repeat_earlier_rows_are_refused(models):
    _, refusal = run(handlers.decode, models, {"output": {}}, "stop", RequestOutputKind.CUMULATIVE)
    assert "reads them as CUMULATIVE" in refusal


def test_dynamos_own_refusal_is_passed_on(models):
    _, chunks = run(handlers.decode, models, {"output": {}}, "error: bad input")
    assert chunks == [{"finish_reason": "error: bad input", "token_ids": []}]


@pytest.mark.parametrize(("top_k", "releases"), [(999, 1), (1, 0)])
def test_a_decode_worker_that_refuses_releases_the_prefills_cache(models, top_k, releases):
    prefilled = {"disaggregated_params": {"kv_transfer_params": STATE}}
    ask = {"output": {"top_k": top_k}}
    engine, _ = run(handlers.decode, models, ask, "length", prefill_result=prefilled)
    calls = engine.notify_kv_transfer_request_rejected.await_args_list
    assert [call.args[1] for call in calls] == [STATE] * releases
