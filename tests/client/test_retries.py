"""How the client retries, packs and halves its requests."""

import json

import pytest

from client.conftest import CHOICE, as_json
from vllm_logits import Client, ServerError

JSON = as_json(CHOICE)
HANG_UP, CUT = b"", (200, {"Content-Length": len(JSON)}, JSON[:10])


def busy(status):
    return status, {"Retry-After": 0.2}, json.dumps({"error": {"message": "busy"}}).encode()


def test_busy_servers_and_broken_connections_are_tried_again(scripted):
    scripted.script = [busy(429), busy(503), HANG_UP, CUT]
    assert Client(scripted.url).score("a")[0].entropy.tolist() == [1]
    assert len(scripted.arrivals) == 5
    assert scripted.arrivals[1] - scripted.arrivals[0] >= 0.2  # Retry-After


@pytest.mark.parametrize(
    ("script", "tries", "message"),
    [
        ([busy(503)] * 9, 3, "answered 503: busy"),
        ([busy(429)] * 9, 3, "answered 429: busy"),
        ([HANG_UP] * 9, 3, "connection to .* failed"),
        ([busy(400)], 1, "answered 400"),
        ([busy(500)], 1, "answered 500"),
        (["silent"], 1, "silent for 0.5 seconds"),
        ([(200, {}, b"<html>")], 1, "cannot be read"),
        ([(200, {}, b"{}")], 1, "has no choices"),
    ],
)
def test_when_it_gives_up(scripted, script, tries, message):
    scripted.script = script
    with pytest.raises(ServerError, match=message):
        Client(scripted.url, max_retries=2, timeout=0.5 if script == ["silent"] else 60).score("a")
    assert len(scripted.arrivals) == tries


def test_concurrency_is_bounded(scripted):
    scripted.delay = 0.02
    assert len(Client(scripted.url, max_concurrency=3).score([[1] * 5000] * 12)) == 12
    assert scripted.most_active in (2, 3)


@pytest.mark.parametrize(
    ("prompts", "view", "sizes"),
    [
        (["a"] * 600, {}, [88, 256, 256]),
        ([[1] * 500] * 20, {}, [4, 16]),
        (["a", [1]] * 3, {}, [3, 3]),
        ([[1] * 100] * 5, {"top_k": 10_000}, [1, 2, 2]),
        ([[1] * 100] * 3, {"dense": True}, [1, 1, 1]),
        ([[1] * 100] * 3, {"dense": True, "start": -1}, [3]),
    ],
)
def test_a_request_is_bounded_in_prompts_tokens_and_bytes(scripted, prompts, view, sizes):
    assert len(Client(scripted.url).score(prompts, **view)) == len(prompts)
    assert sorted(scripted.sizes) == sizes


@pytest.mark.parametrize(("status", "sizes"), [(503, [128, 128, 256]), (413, [128] * 4)])
def test_a_request_that_may_be_too_large_is_halved(scripted, status, sizes):
    """A full queue passes, and a limit on size holds for the rest of the call."""
    scripted.script = [busy(status)]
    assert len(Client(scripted.url, max_concurrency=1).score(["a"] * 512)) == 512
    assert scripted.sizes == sizes


def test_the_unsent_windows_of_a_refused_text_do_not_shrink_later_requests(scripted):
    scripted.script = [busy(400)] * 4  # All four windows, each pair of them, and then the first.
    client = Client(scripted.url, max_concurrency=1, max_prompts_per_request=4)
    with pytest.raises(ServerError, match=r"prompt 0; \.completed holds all the others"):
        client.score([[1] * 16, *[[1, 2]] * 8], window=4, stride=4)
    assert scripted.sizes == [4, 4]


def test_after_a_timeout_prompts_go_one_at_a_time_as_they_may_by_choice(scripted):
    scripted.script = ["silent"]
    assert len(Client(scripted.url, timeout=0.5).score(["a"] * 4)) == 4
    assert len(Client(scripted.url, max_prompts_per_request=1).score(["a"] * 3)) == 3
    assert scripted.sizes == [1] * 7


def test_a_refusal_of_every_prompt_ends_a_long_call_early(scripted):
    scripted.script = [busy(400)] * 10_000
    with pytest.raises(ServerError, match="32 refusals and no success"):
        Client(scripted.url, progress=False).score(["a"] * 5000)
    assert len(scripted.arrivals) < 300


def test_rows_are_never_matched_to_the_wrong_prompts_or_cut_short(scripted):
    scripted.script = [(200, {}, x) for x in (JSON, as_json(CHOICE | {"finish_reason": "abort"}))]
    with pytest.raises(ServerError, match="has 1 choices, and not 2"):
        Client(scripted.url).score(["a", "b"])
    with pytest.raises(ServerError, match="aborted"):
        Client(scripted.url).score("a")


@pytest.mark.parametrize(
    ("ending", "message"),
    [(b"", "ended early"), (b'data: {"error": {"message": "lost", "code": 500}}\n\n', "500: lost")],
)
def test_a_stream_that_has_begun_is_never_repeated_or_cut_silently(scripted, ending, message):
    events = b": keep-alive\n\ndata: " + JSON + b"\r\n\r\n" + ending
    scripted.script = [busy(503), (200, {"Content-Type": "text/event-stream"}, events)]
    stream = Client(scripted.url).stream("a", {"prompt": {}})
    assert next(stream).outputs[0].text == "a\u2028b"
    with pytest.raises(ServerError, match=message):
        next(stream)
    assert len(scripted.arrivals) == 2


def test_mistakes_are_caught_before_sending(scripted):
    with pytest.raises(ValueError, match="base_url must be a URL"):
        Client("localhost:8000")
    with pytest.raises(ValueError, match="Did you mean top_k"):
        Client(scripted.url).score("a", topk=5)
    with pytest.raises(ValueError, match="A prompt must be a text"):
        Client(scripted.url).score(["a", None])
    assert Client(scripted.url).score([]) == scripted.arrivals == []
