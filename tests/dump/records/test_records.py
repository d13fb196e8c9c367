"""Each kind of record gives the right tokens and rows, and no field is silently ignored."""

import csv
import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.chats import HELLO, LEVEL, TOOL, WITH_CALL, call, turn, with_template
from support.corpora import write_jsonl
from support.models import SMOLLM, tokenizer
from support.reading import Reader, teacher_of, with_tokenizer
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer

from vllm_logits.dump import encoder
from vllm_logits.dump.readers.items import BadRecord, InputError

CHAT = "<user>Hi<assistant>Hello"
A, B, C, D = tokenizer().encode("abcd")
SHAREGPT = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]
ALPACA = {"instruction": "Add", "input": "1+1", "output": "2"}
SUM = "<user>Add\n\n1+1<assistant>2"
ONLY = {"assistant_only": True}
MONEY = '{"from":"USD","value":3}'
PAIR = {"conversations": SHAREGPT[:1], "chosen": SHAREGPT[1], "rejected": "Go"}


@pytest.mark.parametrize(
    ("record", "options", "text", "positions"),
    [
        ({"input_ids": [A, B, C]}, {}, "abc", range(3)),
        ({"messages": HELLO}, {}, CHAT, range(9)),
        ({"prompt": "abc", "completion": "de"}, {}, "abcde", [2, 3]),
        ({"prompt": [A, B], "completion": [C]}, {}, "abc", [1]),
        ({"prompt": [0, A], "completion": [B, 0], "attention_mask": [0, 1, 1, 0]}, {}, "ab", [0]),
        ({"prompt": [A], "completion": [B, C], "labels": [A, -100, C]}, {}, "abc", [1]),
        ({"prompt": HELLO[:1], "completion": HELLO[1:]}, {}, CHAT, range(3, 8)),
        ({"prompt": HELLO[:1], "completion": "Hello"}, {}, CHAT, range(3, 8)),
        ({"prompt": "a<thi", "completion": "nk>b"}, {}, "a<think>b", [0, 1]),
        ({"text": "no", "body": "yes"}, {"column": ["body"]}, "yes", range(3)),
        ({"q": "ab", "a": "c"}, {"column": ["q", "a"]}, "abc", [1]),
        ({"text": "abcd"}, {"start": -1}, "abcd", [3]),
        ({"text": "a" * 50}, {"truncate": True}, "a" * 40, range(40)),
        ({"conversations": SHAREGPT}, ONLY, CHAT, range(3, 8)),
        ({"conversations": SHAREGPT, "system": "S"}, {}, f"<system>S{CHAT}", range(18)),
        ({"chat": SHAREGPT}, {"column": ["chat"]}, CHAT, range(9)),
        (ALPACA, ONLY, SUM, [9]),
        (ALPACA | {"input": ""}, {}, "<user>Add<assistant>2", range(6)),
        (ALPACA | {"history": [["Hi", "Hello"]]}, ONLY, CHAT + SUM, [*range(3, 9), 18]),
        (ALPACA | {"text": "x"}, {"column": list(ALPACA)}, SUM, range(11)),
        ({"input_ids": [0, 0, A, B], "attention_mask": [0, 0, 1, 1]}, {}, "ab", [0, 1]),
        ({"input_ids": [A, B, C, D], "labels": [-100, B, -100, D]}, {}, "abcd", [0, 2]),
        ({"input_ids": [A, B, C], "completion_mask": [0, 0, 1]}, ONLY, "abc", [1]),
        (
            {"input_ids": [0, A, B, 0], "attention_mask": [0, 1, 1, 0], "labels": [0, A, B, 0]},
            {},
            "ab",
            [0],
        ),
        (
            {"messages": [HELLO[0], HELLO[1] | {"weight": 0}, *HELLO]},
            ONLY,
            CHAT * 2,
            range(12, 17),
        ),
        (
            {"prompt": [*HELLO, HELLO[0]], "completion": [HELLO[1], *HELLO]},
            ONLY,
            CHAT * 3,
            [*range(12, 18), *range(21, 26)],
        ),
        ({"prompt": "ab"}, {"generate": 3}, "ab", [1, 2, 3]),
        ({"prompt": "a" * 39, "completion": "c"}, {"generate": 3}, "a" * 39, [38, 39]),
        ({"messages": HELLO}, {"generate": 1}, "<user>Hi<assistant>", [3]),
        (
            {"messages": HELLO[:1], "add_generation_prompt": False},
            {"generate": 1},
            "<user>Hi<assistant>",
            [3],
        ),
        ({"messages": HELLO, "history": "edited"}, {"ignore": ["history"]}, CHAT, range(9)),
        ({"prompt": '[{"value": 3}]', "completion": "a"}, {}, '[{"value": 3}]a', [13]),
        ({"messages": [HELLO[1], *HELLO]}, ONLY, f"<assistant>Hello{CHAT}", range(9, 14)),
        ({"messages": HELLO[:1], "completion": "Hello"}, {}, CHAT, range(3, 8)),
        ({"conversations": SHAREGPT[:1], "completion": SHAREGPT[1:]}, {}, CHAT, range(3, 8)),
        ({"prompt": "Hi", "completion": HELLO[1:]}, {}, CHAT, range(3, 8)),
        ({"prompt": HELLO, "completion": "!"}, {}, f"{CHAT}!", [8]),
        ({"prompt": "a ", "completion": "b"}, {"add_eos": True}, "a b<eos>", range(3)),
        ({"messages": [turn("User", "Hi"), turn("gpt", "Hello")]}, ONLY, CHAT, range(3, 8)),
        ({"title": "T", "text": "x"}, {"column": ["title+text"]}, "T\n\nx", range(4)),
        ({"title": "T", "text": "x"}, {"ignore": ["title"]}, "x", [0]),
        ({"instruction": "Add", "context": "1+1", "output": "2"}, ONLY, SUM, [9]),
        (
            {"messages": [HELLO[0], HELLO[1] | {"weight": 0}]},
            {"ignore": ["weight"]},
            CHAT,
            range(9),
        ),
        (ALPACA, {"generate": 1, "column": ["instruction", "input"]}, SUM[:-1], [9]),
        ({"prompt": "a", "completion": MONEY}, {}, f"a{MONEY}", range(len(MONEY))),
        ({"messages": [*HELLO, HELLO[0], HELLO[1] | {"loss": False}]}, ONLY, CHAT * 2, range(3, 9)),
        (PAIR, {"generate": 1}, "<user>Hi<assistant>", [3]),
        ({"instruction": "Hi"}, {"generate": 1}, "<user>Hi<assistant>", [3]),
    ],
)
@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_kinds_of_record(reader, tmp_path, record, options, text, positions, suffix):
    write_jsonl(tmp_path / "c.jsonl", [record])
    pq.write_table(pa.Table.from_pylist([record]), tmp_path / "c.parquet")
    [example] = reader.examples(tmp_path / f"c.{suffix}", **options)
    assert (reader.decode(example.token_ids), example.positions.tolist()) == (text, list(positions))


@pytest.mark.parametrize(
    ("record", "options", "cause"),
    [
        (
            {"prompt": "a", "messages": HELLO, "text": "b"},
            {},
            "Choose with --column text or --column messages",
        ),
        (ALPACA, {"column": ["instruction", "output"]}, "Give --column instruction,input,output"),
        ({"prompt": "a", "completion": "b", "tools": [TOOL]}, {}, "only messages can carry"),
        ({"messages": HELLO, "images": ["a.png"]}, {}, "it has images"),
        ({"messages": HELLO, "chat_template": "x"}, {}, "it has chat_template"),
        ({"messages": [turn("user", [{"type": "image"}])]}, {}, "is not text.*chat"),
        ({"messages": [turn("system", "a"), *HELLO], "system": "b"}, {}, "differs from its system"),
        ({"messages": [turn("user", "caf\udce9")]}, {}, "--encoding"),
        ({"messages": HELLO, "reasoning_effort": "frantic"}, {}, "vLLM cannot render the chat"),
        ({"conversations": [{"from": "narrator", "value": "x"}]}, {}, "is from 'narrator'"),
        ({"input_ids": [A, B], "labels": [B, -100]}, {}, "the token in its place"),
        ({"input_ids": [A, B], "labels": [A]}, {}, "a number for each of its 2 tokens"),
        ({"input_ids": [A, B], "labels": [A, -100]}, {}, "no rows to keep"),
        ({"input_ids": [A, B], "attention_mask": [1, 2]}, {}, "only 0 and 1"),
        ({"input_ids": [A, B], "attention_mask": [0, 0]}, {}, "it has no tokens"),
        ({"input_ids": [A, B, C], "position_ids": [0, 1, 0]}, {}, "packs several"),
        ({"input_ids": [A, B, C], "seq_lengths": [2, 1]}, {}, "packs several"),
        ({"messages": HELLO, "documents": "a, b"}, {}, "give --ignore documents"),
        (
            {"messages": [turn("assistant", None, tool_calls=[{"name": "dim", "level": 3}])]},
            {},
            "Put these under arguments",
        ),
        ({"messages": [turn("user", "dim")], "tools": [TOOL]}, {}, "leaves out tools"),
        ({"messages": WITH_CALL[:2]}, ONLY, "tool calls.*--chat-template.*--allow-dropped"),
        ({"messages": [HELLO[0], HELLO[1] | {"thinking": "So."}]}, {}, "leaves out reasoning"),
        (
            {"messages": [HELLO[0], HELLO[1] | {"weight": 0}]},
            {},
            "--ignore weight.*--assistant-only",
        ),
        ({"messages": HELLO}, {"template_kwargs": {"think": 1}}, "the variable 'think'"),
        ({"text": "a", "system": "b"}, {"column": ["text"]}, "--ignore system"),
        (ALPACA | {"text": "x"}, {}, "--column text or --column instruction,input,output"),
        (
            {"messages": HELLO, "completion": "Hello"},
            {},
            "messages,completion or --column messages",
        ),
        ({"messages": HELLO[:1], "response": "Hello"}, {}, "--column messages,response"),
        ({"title": "T", "text": "x"}, {}, r"--column title\+text.*--ignore title"),
        ({"prompt": "a", "completion": "b", "context": "c"}, {}, "--ignore context"),
        ({"input_ids": [A], "pixel_values": [[0.5]]}, {}, "it has pixel_values.*chat"),
        ({"text": "a", "image_url": "a.png"}, {}, "it has image_url.*chat"),
        ({"messages": HELLO, "image_path": "a.png"}, {}, "--ignore image_path"),
        ({"text": "a"}, {"id_column": "key"}, "it has no key"),
        ({"prompt": "<thi", "completion": "nk>b"}, {}, "begins in the first token"),
        ({"text": "Q?", "answer": "A"}, {}, "--column text,answer or --column text"),
        ({"input_ids": [A], "completion": [B]}, {}, "--column input_ids,completion"),
        ({"prompt": "P", "input": "I", "completion": "A"}, {}, r"prompt\+input,completion"),
        ({"messages": HELLO, "context": "C"}, {}, "--ignore context"),
        ({"messages": HELLO, "loss_mask": [0, 1]}, {}, "--ignore loss_mask"),
        ({"messages": [HELLO[0], None], "completion": "a"}, {}, "must be an object"),
        ({"title": "T", "text": "x"}, {"column": ["title+txt"]}, "it has no field txt"),
        ({"ask": "Q?", "chosen": "a", "rejected": "b"}, {}, "--column PROMPT,chosen"),
        ({"text": "a"}, ONLY, "this is only a text"),
        ({"messages": HELLO[:1]}, ONLY, "no turn of the assistant"),
        ({"prompt": "a" * 41}, {"generate": 3}, "its prompt has 41 tokens"),
    ],
)
def test_what_cannot_be_honoured_is_refused(reader, record, options, cause):
    with pytest.raises(BadRecord, match=cause):
        reader.encode(record, **options)


@pytest.mark.parametrize(
    ("record", "text"),
    [
        (PAIR, CHAT),
        ({"messages": HELLO[:1], "chosen": "Hello", "rejected": "Go"}, CHAT),
        ({"messages": HELLO[:1], "chosen": HELLO[1:], "rejected": []}, CHAT),
        ({"prompt": "Hi", "chosen": HELLO, "rejected": HELLO, "messages": HELLO}, CHAT),
        ({"prompt": "Hi", "chosen": " Hello", "rejected": " Go"}, "Hi Hello"),
        ({"input": "Hi", "chosen": " Hello", "rejected": " Go", "text": ""}, "Hi Hello"),
        ({"instruction": "Hi", "chosen": "Hello", "rejected": "Go"}, CHAT),
    ],
)
@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv"])
def test_a_preference_pair_is_refused_with_the_flag_that_reads_it(
    reader, tmp_path, record, text, suffix
):
    write_jsonl(tmp_path / "c.jsonl", [record])
    pq.write_table(pa.Table.from_pylist([record]), tmp_path / "c.parquet")
    cells = [x if isinstance(x, str) else json.dumps(x) for x in record.values()]
    with (tmp_path / "c.csv").open("w", newline="") as lines:
        csv.writer(lines).writerows([record, cells])
    with pytest.raises(InputError, match="preference pair") as caught:
        reader.examples(tmp_path / f"c.{suffix}")
    columns = re.search(r"--column ([\w,]+)", str(caught.value))[1].split(",")
    [example] = reader.examples(tmp_path / f"c.{suffix}", column=columns, **ONLY)
    assert reader.shown(example) in ((text, "Hello"), (text, " Hello"))


def test_ids(reader):
    for record, want in (({"_id": "doc7"}, "doc7"), ({"id": 1.0}, 1), ({"id": 5, "_id": 6}, 5)):
        assert repr(reader.encode(record | {"text": "x"}).id) == repr(want)
    assert reader.encode({"id": 5, "Doc": "d", "text": "x"}, id_column="doc").id == "d"


@pytest.mark.parametrize(
    ("record", "options", "warning"),
    [
        ({"messages": HELLO, "tools": [TOOL]}, {"allow_dropped": True}, "leaves out tools"),
        ({"messages": [HELLO[0], HELLO[1] | {"thinking": "So."}, *HELLO]}, {}, "earlier turns"),
        ({"messages": [HELLO[1], *HELLO]}, ONLY, "opens with the assistant"),
        ({"messages": [HELLO[0] | {"mood": "glad"}]}, {}, "no template is given"),
        ({"text": "a"}, {"chat_template": "{{ messages }}"}, "through no chat template"),
        ({"input_ids": [A], "labels": 1}, {}, "labels that are not a list"),
        ({"text": "a" * 41}, {"truncate": True}, "cut a record short"),
        ({"messages": HELLO}, {"generate": 1}, "replaced an answer"),
    ],
)
def test_what_is_harmless_is_warned_of(reader, record, options, warning):
    reader.encode(record, warnings := {}, **options)
    [kind] = warnings
    assert warning in kind


def test_one_bos_and_a_token_past_the_head(reader):
    words = tokenizer()
    words.backend_tokenizer.post_processor = TemplateProcessing("<eos> $A", None, [("<eos>", 256)])
    words.bos_token = "<eos>"
    words.add_tokens(["<new>"])
    own = Reader(with_tokenizer(reader.teacher, words))
    for text in ("a", "<eos>a"):
        assert own.encode({"text": text}).token_ids.tolist() == [256, A]
    assert own.encode({"text": "a"}, no_special_tokens=True).token_ids.tolist() == [A]
    with pytest.raises(BadRecord, match="264 is not a token id from 0 to 263"):
        own.encode({"text": "a<new>"})


def test_a_prompt_whose_end_is_split_anew_gets_no_rows(reader):
    words = AutoTokenizer.from_pretrained(SMOLLM)
    own = Reader(with_tokenizer(reader.teacher, words, vocab_size=len(words)))
    assert own.shown(own.encode({"prompt": "Q\n\n", "completion": "A"})) == ("Q\n\nA", "A")


def test_the_ways_to_write_tool_calls_give_the_same_tokens(chat_readers, tmp_path):
    reader, function = chat_readers["reasoning"], {"name": "dim", "arguments": {"level": 3}}
    question, thought = WITH_CALL[0], "Use the tool."
    rest = [turn("tool", "done"), WITH_CALL[3]]
    sharegpt = [
        {"from": "human", "value": "Darker"},
        {"from": "function_call", "value": json.dumps(function), "reasoning_content": thought},
        {"from": "observation", "value": "done"},
        {"from": "gpt", "value": "It is dim."},
    ]
    calling = {"role": "assistant", "thinking": thought}
    records = [
        {"messages": WITH_CALL, "tools": json.dumps([TOOL])},
        {"conversations": sharegpt, "tools": json.dumps([TOOL["function"]])},
        {"messages": [question, calling | {"tool_calls": [function]}, *rest], "tools": [TOOL]},
        {"messages": [question, calling | {"function_call": function}, *rest], "functions": [TOOL]},
        {
            "messages": [
                question,
                calling | {"tool_calls": [{"name": "dim", "parameters": {"level": 3}}]},
                turn("function", "done"),
                rest[1],
            ],
            "tools": [{"name": "dim", "description": "Dims.", "input_schema": LEVEL}],
        },
    ]
    want = reader.decode(reader.encode({"messages": WITH_CALL, "tools": [TOOL]}).token_ids)
    assert f"Tools: {json.dumps([TOOL])}" in want
    assert '<think>Use the tool.</think><tool_call>dim {"level": 3}</tool_call>' in want
    for record in records:
        assert reader.decode(reader.encode(record, warnings := {}).token_ids) == want
        assert warnings == {}

    # Parquet gives this tool the other's parameter, as a null.
    other = json.loads(json.dumps(TOOL).replace("level", "colour"))
    table = pa.Table.from_pylist([{"messages": WITH_CALL, "tools": [t]} for t in (TOOL, other)])
    pq.write_table(table, tmp_path / "c.parquet")
    assert reader.read(tmp_path / "c.parquet")[0][1] == want

    broken = [question, turn("assistant", None, tool_calls=[call("level=3")])]
    with pytest.raises(BadRecord, match="tool call's arguments is not JSON"):
        reader.encode({"messages": broken})


@pytest.mark.parametrize(
    ("declared", "required", "want"),
    [(True, True, '"level": null'), (False, False, "{}"), (True, False, None)],
)
def test_a_null_argument_in_parquet(chat_readers, tmp_path, declared, required, want):
    """It is real if the tool requires it, and comes from another row if the tool lacks it."""
    schema = {"properties": {"level" if declared else "hue": {"type": "integer"}}}
    tool = {"name": "dim", "parameters": schema | {"required": ["level"] * required}}
    calling = turn("assistant", None, tool_calls=[call({"level": None})])
    record = {"messages": [HELLO[0], calling], "tools": [tool]}
    pq.write_table(pa.Table.from_pylist([record]), file := tmp_path / "c.parquet")
    if want is None:
        with pytest.raises(InputError, match=r"'level' of a tool call is null.*--allow-dropped"):
            chat_readers["reasoning"].read(file)
    [[_, text]] = chat_readers["reasoning"].read(file, allow_dropped=want is None)
    assert (want or "{}") in text.partition("<tool_call>")[2]


def test_a_turn_of_which_nothing_is_left_still_ends(models, tmp_path):
    template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}<eos>{% endfor %}"
    template += "{{ '<assistant>' if add_generation_prompt }}"
    reader = Reader(teacher_of(with_template(models["llama"], tmp_path / "m", template)))
    example = reader.encode({"messages": WITH_CALL}, allow_dropped=True, **ONLY)
    assert reader.shown(example)[1] == "<eos>It is dim.<eos>"


def test_a_shortage_of_memory_stops_the_run_and_rejects_nothing(reader, monkeypatch):
    options = {"window": 8, "stride": 8}
    monkeypatch.setattr(encoder, "_ALWAYS_FITS", 0)
    monkeypatch.setattr(encoder, "available_bytes", lambda: 10)
    with pytest.raises(InputError, match=r"short of memory.*resumes"):
        reader.encode({"text": "abc"}, **options)
    monkeypatch.setattr(encoder, "total_bytes", lambda: 20)
    with pytest.raises(BadRecord, match="memory cannot hold"):
        reader.encode({"text": "abc"}, **options)


def test_a_record_that_is_nested_too_deeply_is_a_bad_one(reader):
    nested = {}
    for _ in range(100_000):
        nested = {"a": nested}
    with pytest.raises(BadRecord, match="nested too deeply"):
        reader.encode({"messages": HELLO, "chat_template_kwargs": nested})


def test_a_completion_whose_reasoning_the_template_strips(chat_readers):
    reply = turn("assistant", "<think>\nA greeting.\n</think>\n\nHello")
    reader = chat_readers["forced"]
    record = {"prompt": HELLO[:1], "completion": [reply]}
    with pytest.raises(BadRecord, match="leaves out reasoning"):
        reader.encode(record)
    example = reader.encode(record, warnings := {}, allow_dropped=True)
    assert reader.shown(example)[1] == "\n\nHello<image>"
    assert list(warnings) == ["The chat template leaves out reasoning"]


def test_a_prompt_that_is_rendered_anew_gets_no_rows(chat_readers):
    reader = chat_readers["moving"]
    record = {"prompt": [turn("system", "Be brief."), HELLO[0]], "completion": [HELLO[1], *HELLO]}
    assert reader.shown(reader.encode(record))[1].startswith("Hello<eos>[ask]Be brief.")
