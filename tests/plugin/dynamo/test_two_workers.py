"""Two workers for one model. The last test kills both."""

import concurrent.futures
import itertools

import pytest
from support.dynamo import joined, nvext
from support.models import tokens

from vllm_logits import ServerError, from_openai

ASK = {"prompt": {"top_k": 3}, "output": {"dense": True}}
LONG = {"max_tokens": 240, "ignore_eos": True}


@pytest.fixture(scope="module")
def workers(cluster, models):
    workers = [cluster.add_worker(models["llama"], "two") for _ in range(2)]
    cluster.wait_for("two", *workers)
    return workers


def test_each_prompt_gets_its_own_rows_from_either(cluster, workers, oracle):
    prompts = [tokens(5 + 3 * i) for i in range(24)]
    replies = cluster.client("two").generate(prompts, ASK, max_tokens=4)
    assert [reply.prompt_token_ids for reply in replies] == prompts
    for reply in replies:
        oracle.check(reply, ASK)
    used = {reply.response["nvext"]["worker_id"]["decode_worker_id"] for reply in replies}
    assert used == set(cluster.worker_ids("two"))


def test_a_worker_killed_midway_is_an_error_even_if_dynamo_moves_the_request(
    cluster, workers, oracle
):
    """The front end routes round-robin, so each worker gets one request of each kind."""
    client = cluster.client("two", max_retries=0)

    def whole():
        oracle.check(reply := client.generate([tokens(4)], ASK, **LONG)[0], ASK)
        return len(reply.outputs[0].logits)

    def by_openai(stream):
        extra = {"nvext": nvext(ASK), "ignore_eos": True}
        options = {"prompt": tokens(4), "max_tokens": 240, "stream": stream, "extra_body": extra}
        return len(from_openai(cluster.openai.completions.create(model="two", **options), "output"))

    def rest_of(chunks):
        oracle.check(reply := joined(chunks), ASK)
        return len(reply.outputs[0].logits)

    def started():
        stream = client.stream(tokens(4), ASK, **LONG)
        return itertools.chain(list(itertools.islice(stream, 3)), stream)

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        pairs = []
        for call in ((whole,), (by_openai, False), (by_openai, True)):
            expected = cluster.requests_received() + 2
            pairs.append([pool.submit(*call) for _ in range(2)])
            cluster.wait_for_requests(expected)
        streams = [started(), started()]
        workers[0].kill()
        pairs.append([pool.submit(rest_of, each) for each in streams])
    for pair in pairs:
        lost, kept = sorted(pair, key=lambda each: each.exception() is None)
        assert kept.result() == 240
        with pytest.raises(ServerError, match="Dynamo lost some"):
            lost.result()

    stream = started()
    workers[1].kill()
    with pytest.raises(ServerError):
        list(stream)
