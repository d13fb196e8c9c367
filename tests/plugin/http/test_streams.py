"""Streams add up to the reply that is not streamed."""

import pytest
from support.models import EOS, tokenizer, tokens
from support.oracle import assert_same
from support.servers import NAME, STREAMED_CHOICES

from vllm_logits import from_openai

VIEW = {"dense": True, "top_k": 2}
ASK = {"prompt": VIEW, "output": VIEW}
HELLO = [{"role": "user", "content": "A message that takes several chunks to prefill"}]
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]


def pieces(chunks, index=0):
    return [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]


def assert_adds_up(chunks, whole):
    for choice in whole["choices"]:
        own = pieces(chunks, choice["index"])
        for part in ("prompt", "output"):
            results = (from_openai(reply, part, choice["index"]) for reply in (chunks, whole))
            assert_same(*results, atol=1e-4)
        position = 0
        for piece in own:
            assert bool(piece.get("token_ids")) <= ("logits" in piece)
            if "logits" in piece:
                rows = from_openai({"choices": [piece]}, "output", choice["index"])
                assert (rows.start, rows.target_ids.tolist()) == (position, piece["token_ids"])
                position += len(rows)
        assert [p["finish_reason"] for p in own[:-1]] == [None] * (len(own) - 1)
        assert own[-1]["finish_reason"] == choice["finish_reason"]


@pytest.mark.parametrize("encoding", ["base64", "json"])
@pytest.mark.parametrize(
    "options",
    [{}, {"stream_interval": 3}, {"echo": True}, {"n": 2, "temperature": 1, "seed": 1}],
    ids=lambda options: next(iter(options), "plain"),
)
def test_completions(server, options, encoding):
    body = {"prompt": [tokens(40), tokens(3)], "max_tokens": 8, "logprobs": 2} | options
    body |= {"logits": ASK | {"encoding": encoding}, "return_tokens_as_token_ids": True}
    whole, chunks = server.json(**body), server.chunks(**body)
    assert_adds_up(chunks, whole)
    for choice in whole["choices"]:
        own = pieces(chunks, choice["index"])
        assert "".join(piece["text"] for piece in own) == choice["text"]
        for name in ("token_logprobs", "top_logprobs"):
            joined = [x for piece in own if piece["logprobs"] for x in piece["logprobs"][name]]
            assert joined == [x and pytest.approx(x, abs=1e-4) for x in choice["logprobs"][name]]
    if "stream_interval" in options:
        assert max(len(piece.get("token_ids") or ()) for piece in pieces(chunks)) >= 3


def test_chat_through_the_openai_package_keeps_true_logprobs_beside_the_logits(server):
    request = {"model": NAME, "messages": HELLO, "max_tokens": 6, "temperature": 0}
    request |= {"logprobs": True, "top_logprobs": 2, "extra_body": {"logits": ASK}}
    usage = {"include_usage": True}
    chunks = list(
        server.openai.chat.completions.create(**request, stream=True, stream_options=usage)
    )
    whole = server.openai.chat.completions.create(**request)
    assert_adds_up([chunk.model_dump() for chunk in chunks], whole.model_dump())
    assert chunks[-1].usage.completion_tokens == 6
    rows = from_openai(chunks, "output")
    streamed = [
        e for c in chunks[:-1] if c.choices[0].logprobs for e in c.choices[0].logprobs.content
    ]
    for entries in (streamed, whole.choices[0].logprobs.content):
        want = (rows.top_logits - rows.logsumexp[:, None]).tolist()
        for entry, top in zip(entries, want, strict=True):
            assert [e.logprob for e in entry.top_logprobs] == pytest.approx(top, abs=1e-4)
            assert entry.logprob == pytest.approx(top[0], abs=1e-4)


def test_the_openai_packages_stream_helper_accepts_our_chunks(server):
    request = {"model": NAME, "messages": HELLO, "max_tokens": 3, "extra_body": {"logits": ASK}}
    with server.openai.chat.completions.stream(
        **request, stop=["\0"], logit_bias={EOS: 100}
    ) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
    assert from_openai(chunks, "output").target_ids.tolist() == [EOS]


def test_prompt_rows_arrive_as_prefill_proceeds(server, oracle):
    stream = server.openai.completions.create(
        model=NAME, prompt=tokens(240), max_tokens=0, stream=True, extra_body={"logits": ASK}
    )
    chunks = list(stream)
    starts = [
        rows["start"] for c in chunks if (rows := c.choices[0].model_extra.get("prompt_logits"))
    ]
    assert len(starts) > 5
    assert starts == sorted(set(starts))
    oracle.check_prompt(from_openai(chunks, "prompt"), tokens(240), VIEW)
    assert (len(from_openai(chunks, "output")), chunks[-1].choices[0].finish_reason) == (
        0,
        "length",
    )


@pytest.mark.parametrize("n", [1, 2])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": [tokens(40), tokens(3)]}),
        ("/v1/chat/completions", {"messages": HELLO}),
        ("/inference/v1/generate", {"token_ids": tokens(40)}),
    ],
)
def test_every_chunk_has_usage_and_the_first_has_the_prompts_ids(server, path, body, n):
    n = min(n, STREAMED_CHOICES) if "token_ids" in body else n
    sampling = {"n": n, "max_tokens": 3, "ignore_eos": True, "temperature": 1}
    body = body | ({"sampling_params": sampling} if "token_ids" in body else sampling)
    body |= {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    body |= {"return_token_ids": True}

    def summary(chunks):
        """Returns each choice's last usage, the first chunks' ids, and how often ids came."""
        usage, firsts, count = {}, {}, 0
        for chunk in chunks[:-1]:
            [choice] = chunk["choices"]
            holder, key = (choice, choice["index"]) if "prompt" in body else (chunk, 0)
            firsts.setdefault(key, holder.get("prompt_token_ids"))
            count += holder.get("prompt_token_ids") is not None
            now = [chunk["usage"][f"{kind}_tokens"] for kind in ("prompt", "completion", "total")]
            before = usage.get(choice["index"], now)
            assert (now[0], now[0] + now[1]) == (before[0], now[2])
            assert now[1] >= before[1]
            usage[choice["index"]] = now
        return usage, firsts, count

    ours, plain = (server.chunks(path, **body, logits=ask) for ask in (ASK, None))
    assert summary(ours) == summary(plain)
    own = [c for c in ours[:-1] if "prompt_logits" in c or "prompt_logits" in c["choices"][0]]
    assert own
    assert [chunk["choices"][0].get("token_ids") for chunk in own] == [[]] * len(own)


def test_a_stop_string_ends_the_rows_with_the_tokens(server):
    body = {"prompt": tokens(5), "logit_bias": {64: 100}, "stop": "aaa", "logits": ASK}
    whole = server.json(**body)
    assert (whole["choices"][0]["text"], len(from_openai(whole, "output"))) == ("", 3)
    assert_adds_up(server.chunks(**body), whole)


@pytest.mark.parametrize("return_token_ids", [False, True])
def test_parsers_lose_no_token_and_no_row(server, oracle, return_token_ids):
    call = '<tool_call>{"name": "f", "arguments": {}}</tool_call>'
    script = [*tokenizer().encode(f"<think>Hm</think>Ok{call}"), EOS]
    body = {"messages": HELLO, "tools": TOOLS, "max_tokens": 80, "logits": ASK}
    body |= {"vllm_xargs": {"script": script}, "return_token_ids": return_token_ids}
    whole, chunks = server.json(**body), server.chunks(**body)
    message, own = whole["choices"][0]["message"], pieces(chunks)
    assert (message["reasoning"], message["tool_calls"][0]["function"]["name"]) == ("Hm", "f")
    assert any(piece["delta"].get("tool_calls") for piece in own)
    # A parser held back some token's text, and its id came all the same.
    assert any(piece.get("token_ids") and not piece["delta"] for piece in own)
    assert [id_ for piece in own for id_ in piece.get("token_ids") or ()] == script
    assert_adds_up(chunks, whole)
    prompt = tokenizer().encode(f"<user>{HELLO[0]['content']}<assistant>")
    oracle.check_generated(from_openai(chunks, "output"), prompt, script, VIEW)
