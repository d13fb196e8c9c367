"""A prefill and a decode worker, with a large vocabulary. The last test stops the prefill one."""

import pytest
from support.dynamo import WITHOUT_PLUGIN, joined
from support.models import tokens
from support.oracle import Oracle

from vllm_logits import ServerError

VIEW = {"top_k": 4, "gather": [5, 3], "sample": 3, "max_pool": True, "hidden": True}
ASK = {"prompt": VIEW, "output": VIEW}


@pytest.fixture(scope="module")
def workers(cluster, models):
    roles = ("prefill", "decode")
    workers = {x: cluster.add_worker(models["wide"], "split", disaggregation_mode=x) for x in roles}
    cluster.wait_for("split", *workers.values())
    return workers


@pytest.fixture(scope="module")
def client(cluster, workers):
    return cluster.client("split")


@pytest.fixture(scope="module")
def oracle(models):
    return Oracle(models["wide"])


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("n", [1, 2])
@pytest.mark.parametrize("parts", [["prompt", "output"], ["prompt"], ["output"]])
def test_rows_equal_transformers(client, oracle, streamed, n, parts):
    ask, options = (
        {part: ASK[part] for part in parts},
        {"max_tokens": 5, "n": n, "ignore_eos": True},
    )
    if streamed:
        reply = joined(client.stream(tokens(50), ask, **options))
    else:
        reply = client.chat([{"role": "user", "content": "Hello " * 9}], ask, **options)
    assert [len(choice.token_ids) for choice in reply.outputs] == [5] * n
    oracle.check(reply, ask)


def test_the_decode_worker_does_not_run_the_prompt_again(client, workers, oracle):
    def hits():
        return workers["decode"].log().count("Inject KV cache of 96 tokens")

    before = hits()
    oracle.check(client.generate([tokens(100)], ASK, max_tokens=2)[0], ASK)
    assert hits() == before + 1


def test_score_tokenizes_without_running_anything(client, oracle):
    [rows] = client.score("ab", "cd", top_k=2)
    assert rows.target_ids.tolist() == [66, 67]
    oracle.check_prompt(rows, [64, 65, 66, 67], {"top_k": 2, "spans": [[1, 3]]})


def test_rows_pass_up_to_dynamos_limit_and_no_further(cluster, client, oracle):
    """A dense row takes 267 kB as base64."""
    oracle.check_prompt(client.score([tokens(121)], dense=True)[0], tokens(121), {"dense": True})
    stored = set((cluster.folder / "split").iterdir())
    with pytest.raises(ValueError, match=r"set start or spans, or raise DYN_TCP_MAX_MESSAGE_SIZE"):
        client.score([prompt := tokens(130)], dense=True)
    assert set((cluster.folder / "split").iterdir()) == stored  # The prefill did not run.
    view = {"dense": True, "start": 100}
    oracle.check_prompt(client.score([prompt], **view)[0], prompt, view)
    assert set((cluster.folder / "split").iterdir()) > stored


def test_a_prefill_worker_without_the_plugin_is_named(cluster, client, workers, models):
    known = set(cluster.worker_ids("split"))
    workers["prefill"].stop()
    bare = cluster.add_worker(
        models["wide"], "split", WITHOUT_PLUGIN, disaggregation_mode="prefill"
    )
    cluster.wait_for("split", bare, workers["decode"])
    [worker] = set(cluster.worker_ids("split")) - known
    with pytest.raises(ServerError, match=f"prefill worker {worker} sent no logits"):
        client.score([tokens(20)])
