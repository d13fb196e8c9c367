"""`AsyncLLM`, with delta, cumulative and final outputs."""

import asyncio
import itertools

import pytest
from support.engines import asking
from support.models import tokens
from support.streams import async_engine
from vllm.engine.protocol import StreamingInput
from vllm.sampling_params import RequestOutputKind as Kind

from vllm_logits import Logits
from vllm_logits.plugin.ipc import carrier

ASK = {"prompt": {"dense": True}, "output": {"dense": True, "top_k": 3}}
PROMPT = tokens(40)


@pytest.fixture(scope="module")
def streams(models):
    with async_engine(models["llama"]) as streams:
        yield streams


def check_deltas(outputs, oracle, n=1):
    """Checks a stream of deltas. Returns the number of tokens in each delta of the first choice."""
    [prompt] = [output.prompt_logits for output in outputs if output.prompt_logits is not None]
    oracle.check_prompt(prompt, PROMPT, ASK["prompt"])
    for index in reversed(range(n)):
        pieces = [
            choice for output in outputs for choice in output.outputs if choice.index == index
        ]
        token_ids = []
        for piece in pieces:
            assert piece.logits.start == len(token_ids)
            assert piece.logits.target_ids.tolist() == piece.token_ids
            token_ids += piece.token_ids
        joined = Logits.concat(piece.logits for piece in pieces)
        oracle.check_generated(joined, PROMPT, token_ids, ASK["output"])
    return [len(piece.token_ids) for piece in pieces]


@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize("pause", [0, 0.3], ids=["prompt reader", "slow reader"])
def test_deltas_add_up(streams, oracle, n, pause):
    params = asking(ASK, output_kind=Kind.DELTA, n=n, temperature=1, max_tokens=12)
    sizes = check_deltas(streams.collect(PROMPT, params, pause), oracle, n)
    assert sum(sizes) == 12
    # vLLM merges the outputs that a slow reader has not yet taken.
    assert max(sizes) > 1 if pause else len(sizes) > 1


def test_rows_are_held_back_with_their_tokens(streams, oracle):
    params = asking(ASK, output_kind=Kind.DELTA, stream_interval=3, max_tokens=11)
    sizes = check_deltas(streams.collect(PROMPT, params), oracle)
    assert sum(sizes) == 11
    assert max(sizes) >= 3


@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize("pause", [0, 0.3], ids=["prompt reader", "slow reader"])
def test_every_cumulative_output_is_whole_and_stays_so(streams, oracle, n, pause):
    params = asking(ASK, output_kind=Kind.CUMULATIVE, n=n, temperature=1, max_tokens=6)
    outputs = streams.collect(PROMPT, params, pause)
    assert len(outputs) > 1
    for output in outputs:
        oracle.check(output, ASK)


@pytest.mark.parametrize("n", [1, 3])
def test_final_only(streams, oracle, n):
    [output] = streams.collect(PROMPT, asking(ASK, output_kind=Kind.FINAL_ONLY, n=n, temperature=1))
    assert len(output.outputs) == n
    oracle.check(output, ASK)


def test_rows_equal_tokens_after_an_abort(streams, oracle):
    params = asking(ASK, output_kind=Kind.DELTA, max_tokens=200)
    outputs = streams.collect(PROMPT, params, abort_after=3)
    assert outputs[-1].outputs[0].finish_reason == "abort"
    assert 3 <= sum(check_deltas(outputs, oracle)) < 200


@pytest.mark.parametrize(
    "options",
    [
        {"output_kind": Kind.FINAL_ONLY},
        {"output_kind": Kind.FINAL_ONLY, "n": 2, "temperature": 1},
        {"output_kind": Kind.CUMULATIVE, "stream_interval": 500},
    ],
    ids=["final", "choices", "interval"],
)
def test_an_abort_gives_the_rows_that_no_output_has_needed_yet(streams, oracle, options):
    async def abort_midway():
        params = asking(ask, max_tokens=200, **options)
        queue = await streams.llm.add_request("late", {"prompt_token_ids": PROMPT}, params)
        await streams.read(tokens(1), asking(None, max_tokens=12))
        await streams.llm.abort("late")
        return await queue.get()

    ask = {"output": {"top_k": 3}}
    output = streams.run(abort_midway())
    for choice in output.outputs:
        assert (choice.finish_reason, len(choice.token_ids) > 3) == ("abort", True)
    oracle.check(output, ask)


def test_a_lost_step_raises_for_its_request(streams, monkeypatch):
    numbers, receive = itertools.count(), carrier._open
    monkeypatch.setattr(carrier, "_open", lambda x: {} if next(numbers) == 2 else receive(x))
    for kind in Kind:
        numbers = itertools.count()
        with pytest.raises(Exception, match="tokens without their output rows"):
            streams.collect(tokens(3), asking({"output": {}}, output_kind=kind, max_tokens=9))


def test_an_abort_before_any_row_gives_empty_results(streams):
    async def abort_at_once():
        params = asking(ASK, output_kind=Kind.FINAL_ONLY)
        queue = await streams.llm.add_request("early", {"prompt_token_ids": tokens(250)}, params)
        await streams.llm.abort("early")
        return await queue.get()

    output = streams.run(abort_at_once())
    assert output.outputs[0].token_ids == []
    assert output.outputs[0].logits.top_ids.shape == (0, 3)
    assert len(output.prompt_logits) < 250


def test_a_bad_view_is_a_value_error_and_the_engine_goes_on(streams, oracle):
    with pytest.raises(ValueError, match=r"logits\.output\.top_k is 999"):
        streams.collect(PROMPT, asking({"output": {"top_k": 999}}))
    oracle.check(streams.collect(PROMPT, asking(ASK))[-1], ASK)


def test_streaming_input_is_refused(streams):
    async def pieces():
        yield StreamingInput(prompt={"prompt_token_ids": PROMPT})

    with pytest.raises(ValueError, match="not available with streaming input"):
        streams.collect(pieces(), asking(ASK, output_kind=Kind.DELTA))


def test_a_stream_of_hidden_states_fails_if_the_head_changes(streams):
    async def change_midway():
        params = asking({"output": {"hidden": True}}, output_kind=Kind.DELTA, max_tokens=200)
        async for output in streams.llm.generate({"prompt_token_ids": PROMPT}, params, "changed"):
            if not heads:
                await streams.llm.collective_rpc("load_head", args=(2,))
            heads.add(output.outputs[0].logits.head_id)

    heads = set()
    try:
        with pytest.raises(Exception, match="head's weights changed"):
            streams.run(change_midway())
    finally:
        streams.probe("load_head", 0.5)
    assert len(heads) == 1


def test_a_failure_in_the_worker_raises_for_that_request_alone(streams, oracle):
    async def both():
        asks = ({"output": {"top_k": 13}}, ASK)
        reads = (streams.read(PROMPT, asking(ask, n=2, temperature=1)) for ask in asks)
        return await asyncio.gather(*reads, return_exceptions=True)

    streams.probe("run_out_of_memory", "view")
    error, outputs = streams.run(both())
    assert "output rows raised OutOfMemoryError: out of memory" in str(error)
    oracle.check(outputs[-1], ASK)
