"""Each form of `score`, against transformers. An engine and a server both run these tests.

They need the fixtures `score`, and `prefilled`: a function that counts the tokens computed so far.
"""

import numpy as np
import pytest
import torch

from support.chats import TOOL
from support.models import VOCAB, tokenizer, tokens
from support.oracle import assert_same, check_rows, prompt_positions
from vllm_logits import View
from vllm_logits.scoring import plan

CHAT = [{"role": "user", "content": "Is it so?"}]
RENDERED = "<user>Is it so?<assistant>"
ALL = {"dense": True, "top_k": 2, "gather": [3, 1], "sample": 2, "max_pool": True, "hidden": True}
LENGTH = 256  # the engines' max_model_len


def encode(text):
    return tokenizer().encode(text) if isinstance(text, str) else list(text)


def check_pair(oracle, rows, context, completion, view):
    context, completion = encode(context), encode(completion)
    assert rows.positions.tolist() == [len(context) - 1 + i for i in range(len(completion))]
    check_rows(rows, oracle.generated(context, completion), completion, view)


def test_every_form_of_prompt_with_a_view_of_its_own(score, oracle):
    prompts = ["Hello", tokens(40), CHAT, np.array(tokens(3)), "there", tokens(5)]
    student = torch.tensor([[5, 6], [7, -1], [8, 9]])
    views = [{}, {"spans": [[1, 3], [30, 31]]}, {"start": -2}, {"gather": student}, None]
    views.append({"top_k": 4, "gather": None, "temperature": 2})
    results = score(prompts, views=iter(views), top_k=2, gather=[1])
    prompts[2], views[4] = RENDERED, {}
    for rows, prompt, view in zip(results, prompts, views, strict=True):
        view = {k: v for k, v in ({"top_k": 2, "gather": [1]} | view).items() if v is not None}
        oracle.check_prompt(rows, [int(id_) for id_ in encode(prompt)], view)
    oracle.check_prompt(*score("Hi", views=[View(start=-1)]), encode("Hi"), {"start": -1})
    assert [len(score(one)) for one in ("Hi", tokens(3), CHAT, [CHAT, CHAT], [])] == [1, 1, 1, 2, 0]


@pytest.mark.parametrize("view", [{}, ALL, {"hidden": True}, {"temperature": 2}], ids=len)
def test_a_completion_has_one_row_for_each_token(score, oracle, view):
    contexts = ["Hello", "Hello", "Hello", tokens(40), tokens(40), CHAT, CHAT, CHAT, "a", "Hello"]
    completions = [" é!", "?", [7], tokens(20), "x", "Yes", "N", [9, 9], tokens(3), "?"]
    results = score(contexts, completions, **view)
    for rows, context, completion in zip(results, contexts, completions, strict=True):
        check_pair(oracle, rows, RENDERED if context is CHAT else context, completion, view)


def test_chats_and_completions_of_messages(score, oracle):
    answer, again = {"role": "assistant", "content": "It is"}, {"role": "user", "content": "Ok?"}
    finished, ids = [*CHAT, answer], encode(f"{RENDERED}It is<user>Ok?<assistant>It is")
    oracle.check_prompt(*score(finished), encode(f"{RENDERED}It is"), {})
    check_pair(oracle, *score(finished, " so"), f"{RENDERED}It is", " so", {})
    check_pair(oracle, *score(CHAT, [answer]), RENDERED, "It is", {})
    check_pair(oracle, *score(CHAT, [answer, again, answer]), RENDERED, ids[11:], {})
    positions = [*range(10, 16), *range(20, 25)]
    for call in (([*finished, again, answer],), (CHAT, [answer, again, answer])):
        [rows] = score(*call, assistant_only=True, top_k=2)
        assert rows.positions.tolist() == positions
        check_rows(
            rows, oracle.logits(ids)[positions], [ids[p + 1] for p in positions], {"top_k": 2}
        )


def test_what_the_template_drops_is_refused_unless_allowed(score, oracle):
    for options in ({"tools": [TOOL]}, {"template_kwargs": {"style": "terse"}}):
        with pytest.raises(ValueError, match=r"(?s)leaves out.*allow_dropped=True.*was prompt 0"):
            score(CHAT, "Yes", **options)
        check_pair(oracle, *score(CHAT, "Yes", **options, allow_dropped=True), RENDERED, "Yes", {})


def test_the_sum_is_the_log_likelihood(score, oracle):
    [rows] = score("The capital is", " Paris")
    ids = torch.tensor([encode("The capital is Paris")])
    loss = oracle.model(ids, labels=ids.where(torch.arange(20) >= 14, -100)).loss
    assert rows.target_logprobs.sum().item() == pytest.approx(-6 * loss.item(), abs=1e-3)


def test_a_completions_rows_can_each_have_their_own_ids(score, oracle):
    views = [{"gather": [[1, 2], [3, 4]]}, {"gather": [[5, 6]]}, {"gather": [[7, 8]]}]
    results = score(["Hi"] * 3, ["ab", "c", "d"], views=views)
    for rows, completion, view in zip(results, ["ab", "c", "d"], views, strict=True):
        check_pair(oracle, rows, "Hi", completion, view)


def test_a_shared_context_is_computed_once_from_a_cold_cache(score, prefilled, oracle):
    contexts, choices = [tokens(161, seed) for seed in (11, 12)], [tokens(4, s) for s in range(4)]
    pairs = [(context, choice) for choice in choices for context in contexts]  # not adjacent
    before = prefilled()
    results = score(*zip(*pairs, strict=True), top_k=2)
    assert prefilled() - before == 2 * (160 + 4 * 4)
    for rows, pair in zip(results, pairs, strict=True):
        check_pair(oracle, rows, *pair, {"top_k": 2})


@pytest.mark.parametrize(("count", "prefills"), [(4, 1), (VOCAB, 2)])
def test_one_token_choices_cost_no_prefill_of_their_own(score, prefilled, oracle, count, prefills):
    context, before = tokens(15, count), prefilled()  # too short for the prefix cache
    results = score([context] * count, [[id_] for id_ in range(count)])
    assert prefilled() - before == 15 * prefills
    want = oracle.logits(context)[-1:]
    for id_, rows in enumerate(results):
        assert rows.start == 14
        check_rows(rows, want, [id_], {})


def test_a_pair_may_fill_the_models_length(score, oracle):
    ids = tokens(LENGTH)
    results = score([ids[:200], ids[:255]], [ids[200:], ids[255:]])
    for start, rows in zip((200, 255), results, strict=True):
        check_pair(oracle, rows, ids[:start], ids[start:], {})


@pytest.mark.parametrize(
    "call",
    [
        {"prompts": [[1], tokens(LENGTH)]},
        {"prompts": [[1], tokens(200)], "completions": [[1], tokens(57)]},
        {"prompts": ["a", "a" * 300], "window": LENGTH},
    ],
)
def test_what_leaves_vllm_no_room_is_told_so(score, call):
    with pytest.raises(ValueError, match=r"(?s)too long.*window of at most 255.*was prompt 1"):
        score(**call)


@pytest.mark.parametrize(
    ("length", "window", "stride"),
    [(600, 255, None), (100, 32, 32), (97, 32, 7), (33, 32, 16), (32, 32, 1), (5, 1, None)],
)
def test_windows(score, oracle, length, window, stride):
    ids = tokens(length)
    want = oracle.windowed(ids, window, stride or max(1, window // 2))
    for rows in score([ids, tokenizer().decode(ids)], window=window, stride=stride, **ALL):
        assert rows.positions.tolist() == list(range(length))
        check_rows(rows, want, [*ids[1:], -100], ALL)


def test_windows_with_chosen_rows_completions_and_messages(score, oracle):
    ids, options = tokens(300), {"window": 40, "stride": 25}
    want, targets = oracle.windowed(ids, 40, 25), [*ids[1:], -100]
    spans = [[2, 4], [38, 42], [50, 51], [280, 300]]
    views = [{"start": -70}, {"spans": spans, "gather": np.arange(54).reshape(27, 2)}]
    for rows, view in zip(score([ids, ids], views=views, **options), views, strict=True):
        chosen = prompt_positions(view, 300)
        assert rows.positions.tolist() == chosen
        check_rows(rows, want[chosen], [targets[each] for each in chosen], view)
    starts = (230, 299, 299)
    results = score([ids[:s] for s in starts], [ids[s:] for s in starts], **options)
    for rows, start in zip(results, starts, strict=True):
        assert rows.start == start - 1
        check_rows(rows, want[start - 1 : -1], ids[start:], {})
    [rows] = score([{"role": "user", "content": "ab" * 150}], **options)
    ids = encode(f"<user>{'ab' * 150}<assistant>")
    check_rows(rows, oracle.windowed(ids, 40, 25), [*ids[1:], -100], {})


def test_equal_windows_draw_apart_and_a_seed_fixes_them(score):
    first, again = score([tokens(8) * 3] * 2, window=8, stride=8, sample=20, seed=1)
    assert_same(first, again, atol=1e-4)
    assert (first.sample_ids[8:16] == first.sample_ids[16:]).float().mean() < 0.5


def test_next_ids(score, oracle):
    ids, view = tokens(20), {"spans": [[2, 3], [18, 20]], "next_ids": [9, 4, 9], "top_k": 2}
    [rows] = score(ids, **view)
    assert rows.positions.tolist() == [2, 18, 19, 19, 19]
    check_rows(rows, oracle.logits(ids)[rows.positions], [ids[3], ids[19], 9, 4, 9], view)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"completions": ["b", ""]}, "has no tokens"),
        ({"prompts": ["a", ""], "completions": ["b", "c"]}, "begins in the first token"),
        ({"completions": [[1], [VOCAB]]}, f"holds the id {VOCAB}"),
        ({"prompts": [[1], [1]], "completions": [[1], [VOCAB]]}, f"holds the id {VOCAB}"),
        ({"prompts": [[1], [1]], "completions": [[1], [2, 1.5]]}, r"completion\[1\] must be"),
        ({"prompts": [[1], [1, 2**70]]}, ""),
        ({"completions": ["b", None]}, "A completion must be"),
        ({"prompts": ["a", "\ud800"]}, "not valid Unicode"),
        ({"prompts": ["a", [{"role": "user", "content": [{"type": "image_url"}]}]]}, "not text"),
        ({"views": [{}, {"topk": 1}]}, "Did you mean top_k"),
        ({"views": [{}, {"top_k": 999}]}, "top_k is 999"),
        ({"views": [{}, {"start": 5}]}, "start is 5"),
        ({"views": [{}, {"next_ids": [1] * 257}]}, "the limit is 256"),
        ({"prompts": ["ab"] * 2, "views": [{}, {"next_ids": [1], "spans": [[0, 1]]}]}, "leaves"),
        ({"completions": ["b", "c"], "views": [{}, {"start": 1}]}, "cannot go with completions"),
        ({"completions": ["b", "cd"], "gather": [[1]]}, "has 1 lists of ids.*returns 2 rows"),
    ],
)
def test_a_bad_prompt_is_named(score, call, message):
    with pytest.raises(ValueError, match=rf"(?s){message}.*This was prompt 1\b"):
        score(**{"prompts": ["a", "a"]} | call)
    assert len(score("Hi")[0]) == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"completions": ["b", "c"]}, "has 2 entries for 1 prompts"),
        ({"views": []}, "has 0 entries for 1 prompts"),
        ({"views": {"top_k": 1}}, "views must be a list"),
        ({"views": [View()], "temperature": 2}, "is a View, which sets every option"),
        ({"views": [{}], "topk": 2}, "^view.topk is not an option"),
        ({"next_ids": [1], "window": 8}, "cannot go with window"),
        ({"tools": [TOOL]}, "tools needs a chat template"),
        ({"tools": TOOL}, "Expected `array`.*tools"),
        ({"assistant_only": True}, "assistant_only needs messages"),
        ({"lora": "adapter"}, "LoRARequest|the client's model"),
        ({"stride": 2}, "Give window too"),
        ({"window": 2, "stride": 3}, "would leave tokens out"),
        ({"window": 0}, "window must be an integer of 1 or more"),
    ],
)
def test_bad_arguments(score, call, message):
    with pytest.raises(ValueError, match=message):
        score("a", **call)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"window": 2, "max_pool": True, "top_k": 10**6}, "the vocabulary has"),
        ({"window": 300, "stride": 1}, "too long|maximum context length"),
    ],
)
def test_a_long_text_is_refused_before_its_windows_are_made(score, monkeypatch, options, cause):
    """A client has the server's answer once its first requests, of 256 windows each, are out."""
    made, make = [], plan._request
    monkeypatch.setattr(plan, "_request", lambda *given: made.append(1) or make(*given))
    with pytest.raises(ValueError, match=cause):
        score([5] * 200_000, **options)
    assert len(made) < 3000
