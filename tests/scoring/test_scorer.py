"""How prompts become requests and results again, whatever the back end."""

import itertools

import pytest
from support.fake_backend import FakeBackend
from support.models import tokens
from support.oracle import check_rows

from vllm_logits import View
from vllm_logits.scoring.arguments import Windows, read_prompts
from vllm_logits.scoring.scorer import score_all, score_each
from vllm_logits.tokens import Tokens


def test_choices_that_are_refused_together_are_halved_until_they_pass(models, oracle):
    def refusal(request):
        return ValueError("too many ids") if len(request.view.next_ids) > 3 else None

    backend, context = FakeBackend(models["llama"], refusal=refusal), tokens(5)
    results = score_all(backend, read_prompts([context] * 10, [[i] for i in range(10)], None, {}))
    assert [len(request.indexes) for request in backend.requests] == [10, 5, 5, 2, 3, 2, 3]
    for id_, rows in enumerate(results):
        check_rows(rows, oracle.logits(context)[-1:], [id_], {})


def test_the_one_refused_choice_is_named(models):
    def refusal(request):
        return ValueError("not that id") if 6 in request.view.next_ids else None

    prompts = read_prompts([tokens(5)] * 10, [[i] for i in range(10)], None, {})
    with pytest.raises(ValueError, match=r"(?s)not that id.*This was prompt 6\."):
        score_all(FakeBackend(models["llama"], refusal=refusal), prompts)


def test_a_refused_window_costs_only_its_own_prompt(models, oracle):
    def refusal(request):
        return ValueError("that window") if request.prompt[0] == 99 else None

    texts = [list(range(12)), [*range(4), 99, *range(7)], list(range(1, 13))]
    backend = FakeBackend(models["llama"], refusal=refusal)
    first, refused, last = score_each(
        backend, ((Tokens.of(x), View()) for x in texts), Windows(4, 4)
    )
    assert str(refused) == "that window"
    for rows, ids in ((first, texts[0]), (last, texts[2])):
        check_rows(rows, oracle.windowed(ids, 4, 4), [*ids[1:], -100], {})


def test_a_stream_takes_prompts_only_as_it_needs_them(models):
    backend = FakeBackend(models["llama"])
    endless = ((Tokens.of([1, 2]), View()) for _ in itertools.count())
    assert len(list(itertools.islice(score_each(backend, endless), 3))) == 3
    assert len(backend.requests) == 3
