"""How requests share a server's tokenizer threads. The tests order them by events, not by time."""

import asyncio
import sys
import threading
import types

import orjson
import pytest
from starlette.requests import Request
from support import vocabularies as make
from support.conversations import turn

from vllm_logits.plugin.compat import versions
from vllm_logits.plugin.http import own_routes
from vllm_logits.plugin.http.guard import GUARD_KEY, FieldGuard
from vllm_logits.plugin.serving.tokenize import encode_pairs
from vllm_logits.tokens import Encoder, Input, Tokens

LONG, TIMEOUT = "long " * 400_000, 20


@pytest.fixture
def held(with_trl_template, monkeypatch):
    """Records each tokenized prompt's first characters, and blocks on any with "long" in it."""
    state = types.SimpleNamespace(seen=[], encoders={}, begun=threading.Event())
    state.encoder, state.release = with_trl_template("qwen3")[1], threading.Event()

    def encode(encoder, given):
        state.seen.append(str(given.prompt)[:5])
        state.encoders.setdefault(id(encoder), set()).add(threading.get_ident())
        if "long" in str(given):
            state.begun.set()
            state.release.wait()
        return Tokens.of([len(given.prompt)])

    monkeypatch.setattr(Encoder, "__call__", encode)
    yield state
    state.release.set()


def post(encoder, pairs):
    """Starts the route on a request. Returns its task, and a function that hangs up."""

    async def accept_any_model(_):
        return None

    handler, messages = types.SimpleNamespace(_check_model=accept_any_model), asyncio.Queue()
    state = types.SimpleNamespace(serving_tokenization=handler, logits_encoder=encoder, args=None)
    scope = {"type": "http", "app": types.SimpleNamespace(state=state)}
    scope[GUARD_KEY] = FieldGuard(scope, messages.get, None)
    messages.put_nowait({"type": "http.request", "body": orjson.dumps({"pairs": pairs})})
    task = asyncio.create_task(own_routes.serve_tokenize(Request(scope, messages.get)))
    return task, lambda: messages.put_nowait({"type": "http.disconnect"})


@pytest.mark.parametrize(
    "long",
    [[LONG, None], [[turn("user", "Hi")], None, {"tools": [{"description": LONG}]}]],
    ids=["text", "tools"],
)
def test_shorter_texts_do_not_wait_for_a_long_one(held, long):
    async def run():
        slow = asyncio.create_task(encode_pairs(held.encoder, [["a", None], long]))
        await asyncio.to_thread(held.begun.wait, TIMEOUT)
        lengths = [1, 100_000, *range(1000, 2000)]
        others = encode_pairs(held.encoder, [["a" * n, None] for n in lengths])
        answer = await asyncio.wait_for(others, TIMEOUT)
        assert [pair["token_ids"] for pair in answer["pairs"]] == [[n] for n in lengths]
        assert not slow.done()
        held.release.set()
        assert len((await slow)["pairs"]) == 2

    asyncio.run(run())
    assert {len(threads) for threads in held.encoders.values()} == {1}


def test_a_request_of_many_texts_takes_turns_with_others(held):
    async def run():
        pairs = [["long", None], *[["a" * 5000, None]] * 1000]
        many = asyncio.create_task(encode_pairs(held.encoder, pairs))
        await asyncio.to_thread(held.begun.wait, TIMEOUT)
        one = asyncio.create_task(encode_pairs(held.encoder, [["one", None]]))
        await asyncio.sleep(0)
        held.release.set()
        await asyncio.gather(many, one)

    asyncio.run(run())
    assert held.seen.index("one") < 10


def test_the_work_of_clients_that_hang_up_is_dropped(held, monkeypatch):
    monkeypatch.setattr(versions, "chosen_tokenize_limit", lambda _: None)

    async def run():
        requests = [post(held.encoder, [[LONG, None], ["rest", None]]) for _ in range(6)]
        await asyncio.to_thread(held.begun.wait, TIMEOUT)
        for task, hang_up in requests:
            hang_up()
            await asyncio.wait_for(task, TIMEOUT)
        last, _ = post(held.encoder, [["last " * 400_000, None]])
        held.release.set()
        assert (await last).status_code == 200

    asyncio.run(run())
    assert held.seen == ["long ", "last "]


def test_chats_that_are_rendered_at_once_keep_their_own_templates(with_trl_template):
    """Threads cannot share a renderer, which stores each chat's template and has one event loop."""
    _, alone = with_trl_template("qwen3")
    fresh = make.encoder_of(alone.texts.tokenizer.name_or_path)
    own = {"chat_template": "{% for m in messages %}<s>{{ m.content }}{% endfor %}"}
    short = [[[turn("user", "Hi")], None, {}]] * 100
    long = [[[turn("user", "a b " * 10_000)], None, own]] * 5

    async def run():
        return await asyncio.gather(*(encode_pairs(fresh, x) for x in (short, long)))

    for pairs, answer in zip((short, long), asyncio.run(run()), strict=True):
        assert answer["pairs"] == [alone(Input.read(*pairs[0])).to_json()] * len(pairs)


def test_no_long_prompt_stays_in_memory(with_trl_template):
    _, encode = with_trl_template("qwen3")
    prompt = "a b" * 100_000
    references = sys.getrefcount(prompt)
    encode(Input(prompt, [5]))
    assert sys.getrefcount(prompt) == references
