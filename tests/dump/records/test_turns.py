"""--assistant-only finds the tokens that the assistant would have generated."""

import json
import random
import shutil
from pathlib import Path

import mistral_common
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from support.chats import (
    CONVERSATIONS,
    HELLO,
    TEMPLATES,
    TOOL,
    WITH_CALL,
    assistant_mask,
    call,
    turn,
    with_template,
)
from support.commands import forked, succeeds
from support.corpora import ENGINE, write_jsonl
from support.models import COMMON, SMOLLM
from support.reading import Reader, teacher_of

from vllm_logits import open_store
from vllm_logits.dump.readers.items import BadRecord

PIECES = ["a", "b", " ", "\n", "é", "日", "<eos>", "<assistant>", "Assistant:", "[/ask]", "}"]


def conversation(rng):
    def text():
        return "".join(rng.choices(PIECES, k=rng.randint(0, 4)))

    messages = [turn("system", f"s{text()}")] * (rng.random() < 0.3)
    for _ in range(rng.randint(1, 3)):
        messages.append(turn("user", text()))
        for number in range(rng.choice([0, 0, 1, 2])):
            calls = [call(json.dumps({"level": number}))] * rng.randint(1, 2)
            thought = {"reasoning": "Why"} if rng.random() < 0.5 else {}
            messages.append(
                turn("assistant", rng.choice([None, "So"]), tool_calls=calls, **thought)
            )
            messages.append(turn("tool", f"t{text()}", tool_call_id="call00001"))
        messages.append(turn("assistant", f"{text()}x{text()}"))
    return {"messages": messages + [turn("user", "?")] * (rng.random() < 0.2)}


def wanted_positions(teacher, record):
    return [i - 1 for i, is_own in enumerate(assistant_mask(teacher, record)) if is_own]


@pytest.mark.parametrize("name", TEMPLATES)
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.integers().map(random.Random).map(conversation) | st.sampled_from(CONVERSATIONS))
def test_the_rows_are_those_that_the_template_marks(chat_readers, name, record):
    reader = Reader(chat_readers[name].teacher)
    example = reader.encode(record, assistant_only=True, truncate=True, allow_dropped=True)
    want = [p for p in wanted_positions(reader.teacher, record) if p + 1 < len(example.token_ids)]
    assert example.positions.tolist() == want, reader.shown(example)


def test_the_rows_equal_those_positions_of_a_full_dump(chatty, chat_readers, oracle, tmp_path):
    records = [*CONVERSATIONS, *(conversation(random.Random(seed)) for seed in range(30))]
    corpus, stores = write_jsonl(tmp_path / "c.jsonl", records), []
    flags = ["--top-k=3", "--sample=2", "--window=128", "--stride=100", "--shard-mib=0.02", *ENGINE]
    for name, more in (("full", []), ("only", ["--assistant-only"])):
        succeeds(forked("dump", chatty["reasoning"], corpus, tmp_path / name, *more, *flags))
        stores.append(open_store(tmp_path / name))
    for record, full, only in zip(records, *stores, strict=True):
        positions = wanted_positions(chat_readers["reasoning"].teacher, record)
        assert only.logits.positions.tolist() == positions
        assert only.token_ids.tolist() == full.token_ids.tolist()
        for name, array in only.logits.arrays().items():
            assert array == pytest.approx(full.logits.arrays()[name][positions], abs=1e-4)
        want = oracle.windowed(full.token_ids.tolist(), 128, 100)
        assert full.logits.top_logits == pytest.approx(want.topk(3).values, abs=1e-3)

    batch = stores[1].collate(some := [stores[1][i] for i in (0, 3, 9)])
    targets = batch["logits"].target_ids
    assert batch["labels"][batch["labels"] != -100].tolist() == targets.tolist()
    assert batch["labels"][:, 1:][batch["row_mask"][:, :-1]].tolist() == targets.tolist()
    assert batch["row_mask"].sum(1).tolist() == [len(each.logits) for each in some]


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages[-2:] %}<{{ m.role }}>{{ m.content }}<eos>{% endfor %}",
        "{% for m in messages | reverse %}<{{ m.role }}>{{ m.content }}<eos>{% endfor %}",
        "{% for m in messages %}<{{ m.role }}>{{ m.content | upper }}<eos>{% endfor %}",
        "{% for m in messages %}{{ m.content | length }}:{{ m.content }}{% endfor %}",
    ],
)
def test_turns_that_cannot_be_found_are_refused(models, tmp_path, template):
    reader = Reader(teacher_of(with_template(models["llama"], tmp_path / "m", template)))
    with pytest.raises(BadRecord, match=r"'s message '.*' cannot be found"):
        reader.encode({"messages": HELLO * 2}, assistant_only=True, allow_dropped=True)


@pytest.mark.parametrize(
    ("closing", "own"),
    [
        ("", "Hello<user>Hello"),
        (
            "<eos>\n{{ '<image>' if loop.last and not add_generation_prompt }}",
            "Hello<eos>Hello<eos>",
        ),
    ],
)
def test_a_turn_ends_with_the_token_that_stops_the_model(models, tmp_path, closing, own):
    template = (
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}" + closing + "{% endfor %}"
        "{{ '<assistant>' if add_generation_prompt }}"
    )
    reader = Reader(teacher_of(with_template(models["llama"], tmp_path / "m", template)))
    assert reader.shown(reader.encode({"messages": HELLO * 2}, assistant_only=True))[1] == own


@pytest.mark.slow
def test_a_real_tokenizer_whose_tokens_span_the_boundaries():
    reader = Reader(teacher_of(SMOLLM))
    messages = [HELLO[0], turn("assistant", "\n\nHello there."), *HELLO]
    text, own = reader.shown(reader.encode({"messages": messages}, assistant_only=True))
    assert text.endswith("<|im_start|>assistant\nHello<|im_end|>\n")
    assert own == "\n\n\nHello there.<|im_end|>Hello<|im_end|>"


@pytest.mark.slow
def test_a_tokenizer_that_is_not_from_transformers(tmp_path):
    transformers.MistralConfig(
        **COMMON | {"vocab_size": 131_072}, architectures=["MistralForCausalLM"]
    ).save_pretrained(tmp_path)
    shutil.copy(
        Path(mistral_common.__file__).parent / "data/tekken_240911.json", tmp_path / "tekken.json"
    )
    reader = Reader(teacher_of(str(tmp_path), flags=["--tokenizer-mode", "mistral"]))
    start, end, opens, closes = 1, 2, 3, 4  # its control tokens
    hi, hello = (
        reader.teacher.tokenizer.encode(x, add_special_tokens=False) for x in ("Hi", "Hello")
    )
    ids = reader.encode({"messages": HELLO}).token_ids.tolist()
    assert ids == [start, opens, *hi, closes, *hello, end]
    calling = {key: value for key, value in WITH_CALL[1].items() if key != "reasoning"}
    messages = [turn("system", "Be brief."), WITH_CALL[0], calling, *WITH_CALL[2:], *HELLO]
    example = reader.encode({"messages": messages, "tools": [TOOL]}, assistant_only=True)
    assert reader.shown(example)[1] == (
        '[TOOL_CALLS][{"name": "dim", "arguments": {"level": 3}, "id": "call00001"}]</s>'
        "It is dim.</s>Hello</s>"
    )
