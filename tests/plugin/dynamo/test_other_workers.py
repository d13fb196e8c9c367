"""Workers with a tool parser and limits, default settings, vLLM's tokenizer, or no plugin."""

import concurrent.futures

import pytest
from support.chats import HELLO, TOOL
from support.commands import forked
from support.dynamo import WITHOUT_PLUGIN, joined, nvext
from support.models import tokenizer, tokens
from support.servers import OFFERS_HEAD

from vllm_logits import ServerError, from_openai

ASK = {"prompt": {"top_k": 3}, "output": {"top_k": 3}}
LIMITS = {
    "allowed_views": ["top_k", "dense"],
    "max_request_bytes": 200_000,
    "max_inflight_bytes": 200_000,
}


@pytest.fixture(scope="module", autouse=True)
def workers(cluster, models):
    model, settings = models["llama"], {"additional_config": {"logits": LIMITS}}
    offers_head = OFFERS_HEAD["additional_config"]
    workers = {
        "tools": cluster.add_worker(model, "tools", dyn_tool_call_parser="hermes", **settings),
        "usual": cluster.add_worker(
            model, "usual", allows_all=False, additional_config=offers_head
        ),
        "bare": cluster.add_worker(model, "bare", WITHOUT_PLUGIN),
        "text": cluster.add_worker(model, "text", use_vllm_tokenizer=True),
    }
    for name, worker in workers.items():
        cluster.wait_for(name, worker)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_tool_parser_loses_no_rows(cluster, oracle, streamed):
    call = f'On it.<tool_call>{{"name":"{TOOL["function"]["name"]}","arguments":{{}}}}</tool_call>'
    options = {"tools": [TOOL], "guided_choice": [call], "max_tokens": 80}
    client, messages = cluster.client("tools"), [{"role": "user", "content": "Call it."}]
    if streamed:
        reply = joined(chunks := list(client.stream_chat(messages, ASK, **options)))
        # The client finds lost rows by these ids, so the parser must not drop them.
        ids = (chunk.response["nvext"].get("completion_token_ids", ()) for chunk in chunks)
        assert [id_ for each in ids for id_ in each] == reply.outputs[0].token_ids
    else:
        reply = client.chat(messages, ASK, **options)
    [choice] = reply.outputs
    assert (choice.text, choice.finish_reason) == ("On it.", "tool_calls")
    assert tokenizer().decode(choice.token_ids) == call + "<eos>"
    oracle.check(reply, ASK)


@pytest.mark.parametrize(
    ("view", "cause"), [({"hidden": True}, "allowed_views"), ({"dense": True}, "max_request_bytes")]
)
def test_the_workers_settings_hold(cluster, view, cause):
    with pytest.raises(ValueError, match=cause) as refusal:
        cluster.client("tools").score([tokens(200)], **view)
    assert "binary" not in str(refusal.value)


def test_by_default_no_caller_gets_what_discloses_the_model(cluster, oracle):
    client = cluster.client("usual")
    oracle.check_prompt(client.score([tokens(5)], top_k=256)[0], tokens(5), {"top_k": 256})
    for view in ({"dense": True}, {"max_pool": True}, {"hidden": True}, {"top_k": 257}):
        with pytest.raises(ValueError, match=r"allowed_views.*--api-key"):
            client.score([tokens(5)], **view)
    with pytest.raises(ServerError, match=r"allowed_views.*--api-key") as refusal:
        client.head()
    assert refusal.value.status == 403


def test_an_unknown_model_is_not_taken_for_a_missing_route(cluster):
    with pytest.raises(ServerError, match=r"(?i)model not found") as refusal:
        cluster.client("absent").head()
    assert refusal.value.status == 404


def test_the_head_is_not_given_away(cluster):
    with pytest.raises(ServerError, match="serve_head") as refusal:
        cluster.client("tools").head()
    assert refusal.value.status == 403


def test_a_full_worker_is_tried_again_and_forgets_an_abandoned_stream(cluster, oracle):
    ask, options = {"output": {"dense": True}}, {"max_tokens": 100, "ignore_eos": True}
    stream = cluster.client("tools").stream(tokens(4), ask, **options)
    next(stream)
    with pytest.raises(ServerError, match="max_inflight_bytes") as refusal:
        cluster.client("tools", max_retries=0).generate([tokens(5)], ask, **options)
    assert refusal.value.status == 429
    stream.close()
    client = cluster.client("tools")
    with concurrent.futures.ThreadPoolExecutor() as pool:
        replies = list(pool.map(lambda x: joined(client.stream(x, ask, **options)), [[1], [2]]))
    for reply in [*replies, *client.generate([tokens(5), tokens(6)], ask, **options)]:
        oracle.check(reply, ask)


def test_a_worker_without_the_plugin_is_named(cluster):
    client, [worker] = cluster.client("bare"), cluster.worker_ids("bare")
    reply = cluster.post(model="bare", prompt="Hi", max_tokens=2, nvext=nvext(ASK))
    for call in (
        lambda: client.score("A text"),
        lambda: client.score([tokens(5)]),
        lambda: client.generate("Hi", ASK, max_tokens=2),
        lambda: list(client.stream("Hi", ASK, max_tokens=2)),
        lambda: from_openai(reply.json(), "output"),
    ):
        with pytest.raises(ServerError, match=f"worker {worker} sent no logits. Install"):
            call()


def test_a_worker_that_tokenizes_refuses(cluster):
    with pytest.raises(ValueError, match="--use-vllm-tokenizer"):
        cluster.client("text").chat(HELLO[:1], ASK, max_tokens=2)


def test_a_model_must_be_chosen_among_several(cluster):
    report = forked("doctor", "--server", cluster.url)
    assert report.returncode == 1
    assert "bare" in report.stdout
    assert "Name the model" in report.stdout
