"""The `processed` view over HTTP, and servers of several processes."""

import re
import time

import pytest
from support.engines import asking
from support.models import tokens
from support.processing import check_processed
from support.servers import serve

from vllm_logits import Client, from_openai

COLD = {"temperature": 0.01, "top_p": 0.3, "max_tokens": 4, "ignore_eos": True}
ASK = {"output": {"dense": True}, "processed": {"dense": True, "top_k": 3}}


@pytest.mark.parametrize("encoding", ["base64", "json", "binary"])
def test_minus_infinity_survives_each_encoding(server, oracle, encoding):
    [reply] = Client(server.url).generate([tokens(9)], ASK | {"encoding": encoding}, **COLD)
    oracle.check(reply, ASK)
    check_processed(reply, asking(ASK, **COLD))
    assert reply.outputs[0].processed_logits.top_logits[:, 1:].isneginf().all()


@pytest.mark.parametrize(
    "body", [{"prompt": "Hi"}, {"messages": [{"role": "user", "content": "Hi"}]}]
)
def test_it_is_strict_json_streamed_or_not(server, body):
    body = body | COLD | {"logits": ASK | {"encoding": "json"}}
    whole, chunks = server.json(**body), server.chunks(**body)
    assert "-inf" in whole["choices"][0]["processed_logits"]["dense"][0]
    ours, streamed = from_openai(whole, "processed"), from_openai(chunks, "processed")
    assert (len(ours), ours.top_ids.tolist()) == (4, streamed.top_ids.tolist())


@pytest.mark.wide
def test_data_parallel_engines_behind_several_api_servers(models, oracle):
    ask = ASK | {"prompt": {"dense": True, "gather": tokens(2000)}}  # Each engine gets this once.
    options = {"n": 2, "temperature": 0.8, "top_k": 9, "max_tokens": 12}
    flags = {"data_parallel_size": 2, "api_server_count": 2, "enable_log_requests": True}
    with serve(models["llama"], {"OMP_NUM_THREADS": "1"}, **flags) as server:
        prompts = [tokens(1 + i % 40, i) for i in range(120)]
        # One API server may start later than the other, or accept all of a client's connections.
        replies, deadline = [], time.monotonic() + 120
        while {*re.findall(r"ApiServer_(\d).*Received request", server.log())} != {"0", "1"}:
            assert time.monotonic() < deadline
            replies += Client(server.url).generate(prompts, ask, **options)
        prompts *= len(replies) // len(prompts)
        for engine in (0, 1):
            assert server.metric(f'vllm:prompt_tokens_total{{engine="{engine}"') > 0
        assert server.metric('vllm_logits_rows_total{part="prompt"}') == sum(map(len, prompts))
    for reply, prompt in zip(replies, prompts, strict=True):
        assert reply.prompt_token_ids == prompt
        oracle.check(reply, ask)
        check_processed(reply, asking(ask, **options))
