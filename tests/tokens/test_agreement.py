"""`score`, `dump` and `eval` give an input the same tokens, on an engine and through a server.

`dump`'s ids and positions are taken as the claim. transformers scores those, and every other way
must give the same rows or the same sum.
"""

import os
import types

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import vocabularies as make
from support.conversations import ASK, WEATHER, calls, result, turn
from support.engines import DEFAULTS, engine, in_own_process
from support.oracle import Oracle, check_rows
from support.reading import Reader, teacher_of
from support.servers import FORK, serve

from vllm_logits import Client, score
from vllm_logits.client.backend import ServerBackend
from vllm_logits.dump import model_info
from vllm_logits.dump.readers.items import BadRecord

LENGTH = {"max_model_len": 2048, "max_num_batched_tokens": 2048}
PIECES = ["Yes", "the", "wat", "er", "2", " ", "\n", ".", "é", "日", "<s>", "</s>", "<|im_end|>"]
texts = st.lists(st.sampled_from(PIECES), min_size=1, max_size=5).map("".join)
users, answers = (texts.map(lambda x, role=role: turn(role, x)) for role in ("user", "assistant"))
thoughtful = texts.map(lambda x: turn("assistant", x, reasoning="So."))
questions = st.one_of(
    st.tuples(users),
    st.tuples(texts.map(lambda x: turn("system", x)), users),
    st.tuples(users, answers, users),
).map(list)
prefills = st.tuples(users, answers).map(list)
completions = st.one_of(
    st.tuples(answers | thoughtful),
    st.tuples(st.just(calls("Oslo")), st.just(result("Hot")), answers),
).map(list)


def request(*arguments):
    return [types.SimpleNamespace(args=arguments)]


def backend(**arguments):
    from vllm_logits.integrations.lm_eval import VllmLogitsLM

    return VllmLogitsLM(**arguments)


@pytest.fixture(scope="module")
def ways(folder):
    """Its tokenizer puts BOS before a text and EOS after it, and its template thinks."""
    tokenizer = make.byte_level(make.trl_template("qwen3_5_think"), "<s> $A </s>")
    model = make.save_model(
        folder / "agreeing", tokenizer, has_weights=True, max_position_embeddings=2048
    )
    with engine(model, **LENGTH) as llm, serve(model, FORK, **LENGTH) as server:
        served = model_info.of_server(ServerBackend(Client(server.url)), model, model)
        yield types.SimpleNamespace(
            oracle=Oracle(model),
            readers=[Reader(teacher_of(model, 2000)), Reader(served)],
            scorers=[lambda *args, **kwargs: score(llm, *args, **kwargs), Client(server.url).score],
            harness=backend(pretrained=model, base_url=server.url),
        )


def check_agreement(ways, prompt, completion, tools=None, assistant_only=False):
    """Returns the log-likelihood, or None if all refuse the input."""
    record = {"prompt": prompt, "completion": completion, "tools": tools}
    if completion is None:
        record = {"text" if isinstance(prompt, str) else "messages": prompt}
    options = {"assistant_only": assistant_only}
    try:
        first, second = (reader.encode(record, **options) for reader in ways.readers)
    except BadRecord:
        for scorer in ways.scorers:
            with pytest.raises(ValueError, match=r"no tokens|nothing predicts|no fixed place"):
                scorer(prompt, completion, tools=tools, **options)
        return None
    ids, positions = first.token_ids.tolist(), first.positions.tolist()
    assert (second.token_ids.tolist(), second.positions.tolist()) == (ids, positions)
    want, targets = ways.oracle.logits(ids)[positions], [[*ids, -100][p + 1] for p in positions]
    for scorer in ways.scorers:
        [rows] = scorer(prompt, completion, tools=tools, top_k=2, **options)
        assert rows.positions.tolist() == positions
        check_rows(rows, want, targets, {"top_k": 2})
    return sum(row[x].item() for row, x in zip(want.log_softmax(1), targets, strict=True) if x >= 0)


seeded = settings(max_examples=40, derandomize=True, deadline=None, database=None)


@seeded
@given(texts | questions | prefills, texts)
def test_a_text_completion(ways, prompt, completion):
    if (want := check_agreement(ways, prompt, completion)) is not None:
        context = prompt if isinstance(prompt, str) else ways.harness.apply_chat_template(prompt)
        [(got, _)] = ways.harness.loglikelihood(request(context, completion), disable_tqdm=True)
        assert got == pytest.approx(want, abs=1e-3)


@seeded
@given(texts)
def test_a_text_alone(ways, text):
    [got] = ways.harness.loglikelihood_rolling(request(text), disable_tqdm=True)
    assert got == pytest.approx(check_agreement(ways, text, None), abs=1e-3)


@seeded
@given(questions, completions, st.booleans())
def test_turns(ways, prompt, completion, assistant_only):
    tools = [WEATHER] if len(completion) > 1 else None
    assert check_agreement(ways, prompt, completion, tools, assistant_only) is not None
    if not tools:
        assert check_agreement(ways, prompt + completion, None, None, assistant_only) is not None


@seeded
@given(texts | questions)
def test_a_prompt_to_answer(ways, prompt):
    example = ways.readers[0].encode({"prompt": prompt}, generate=1)
    context = prompt if isinstance(prompt, str) else ways.harness.apply_chat_template(prompt)
    assert ways.harness.tok_encode(context) == example.token_ids.tolist()
    assert ways.readers[0].decode(example.token_ids).endswith(context[-1])


def test_template_variables_reach_the_template(ways):
    for scorer in ways.scorers:
        [on], [off] = (scorer([ASK], template_kwargs={"enable_thinking": x}) for x in (True, False))
        assert ways.readers[0].decode(off.target_ids[len(on) - 3 : -1]) == "<think>\n\n</think>\n\n"


@pytest.mark.engine
@in_own_process
def test_eval_on_tekken(folder):
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    model = make.save_model(folder / "tekken", "tekken_240911.json", "mistral", has_weights=True)
    harness, oracle = backend(pretrained=model, **DEFAULTS), Oracle(model)
    context = harness.apply_chat_template([turn("user", "Hi")])
    assert harness.tok_encode(context) == (ids := [1, 3, 37133, 4])
    assert harness.apply_chat_template([turn("user", "😀晴")]) == "<s>[INST]😀晴[/INST]"
    assert harness.tok_encode("Hi") == [1, 37133]
    [yes] = harness.tokenizer.encode("Yes", add_special_tokens=False)
    [(got, _)] = harness.loglikelihood(request(context, "Yes"))
    assert got == pytest.approx(oracle.logits(ids)[-1].log_softmax(0)[yes].item(), abs=1e-3)
    [answer] = harness.generate_until(request(context, {"until": [], "max_gen_toks": 1}))
    assert answer == harness.tokenizer.decode([oracle.logits(ids)[-1].argmax().item()])
