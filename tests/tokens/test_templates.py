"""The table of conversations under real chat templates, against transformers and TRL.

The ids must be those that transformers renders. The targets must be those that TRL's training
template marks. A refusal passes only if transformers fails too, or loses a part of the chat.
"""

import functools
import itertools
import json
import re

import pytest
from support.conversations import ASK, CHATS, REPLIES, SPECIAL, YES, tools_of
from support.vocabularies import TRL, trl_template

from vllm_logits.tokens import Input, Options, TokenError

TEMPLATES = """cohere2 deepseek_r1_distill deepseekv3 gemma3 gemma4 gemma4_v5 glm4moe glm4_7 gptoss
lfm2_v2 llama3_1 llama3_1_v2 llama3_2 mistral mistral_large_4 muse_glimmer nemotron_3_nano
olmo3_think phi3 phi4 qwen2_5 qwen3 qwen3_5_think qwen3_6 qwen3_coder smollm2""".split()  # noqa: SIM905
# These take content only as parts, so transformers renders no text of the table under them.
FOR_PARTS = ("idefics", "smolvlm", "llava")
OTHERS = sorted(
    name
    for name in (file.stem for file in TRL.glob("*.jinja"))
    if name not in TEMPLATES and not name.endswith("_training") and not name.startswith(FOR_PARTS)
)
SETUPS = [*TEMPLATES, "sentencepiece", "appends EOS"]
EVERY_SETUP = [*SETUPS, *(pytest.param(name, marks=pytest.mark.wide) for name in OTHERS)]


@pytest.fixture
def setup(request, with_trl_template):
    """A template's name, its tokenizer, and our encoder."""
    if request.param == "sentencepiece":
        return "mistral", *request.getfixturevalue("sentencepiece")
    if request.param == "appends EOS":
        return "qwen3", *with_trl_template("qwen3", "<s> $A </s>")
    return request.param, *with_trl_template(request.param)


@functools.cache
def between_turns(tokenizer):
    """All that the template writes from one answer to the next, but for reasoning tags."""
    text = tokenizer.apply_chat_template(
        [ASK, YES, ASK], tokenize=False, add_generation_prompt=True
    )
    return re.sub(r"</?think>|Is it hot\?", "", text.partition(YES["content"])[2])


def table(tokenizer):
    for name, chat in CHATS.items():
        spelled = json.dumps(between_turns(tokenizer))[1:-1]
        yield name, json.loads(json.dumps(chat).replace(SPECIAL, spelled)), tools_of(name, chat)


def rendered(tokenizer, messages, tools, **options):
    """The text, or None if the template fails or leaves out a part that matters."""
    try:
        text = tokenizer.apply_chat_template(messages, tools, tokenize=False, **options)
    except Exception:
        return None
    calls = [x for message in messages for x in message.get("tool_calls", ())]
    texts = [x["function"]["arguments"]["city"] for x in calls] + ["Reports"] * bool(tools)
    texts += [message["content"].partition("<")[0] for message in messages[:-1]]
    parts = [word for each in texts for word in re.findall(r"\w+", each)[:1]]
    parts += re.findall(r"Add them|Look it up", json.dumps(messages[-1]))
    words = set(re.findall(r"\w+", text))  # A part of one letter may also begin some other word.
    return text if all(x in (text if x[1:] else words) for x in parts) else None


def encoded(encode, given, want, case, refusals):
    """Our tokens, or None after a refusal that the oracle bears out."""
    try:
        tokens = encode(given)
    except TokenError as error:
        assert want is None, f"{case}: {error}"  # noqa: PT017
        assert "--chat-template" in str(error)  # noqa: PT017
        refusals.append(case)
        return None
    assert want is not None, f"{case} is not refused"
    return tokens


def turns(tokenizer, ids, mask):
    runs = itertools.groupby(zip(ids, mask, strict=True), key=lambda pair: bool(pair[1]))
    return [tokenizer.decode([x for x, _ in run]) for is_target, run in runs if is_target]


def trl_targets(name, tokenizer, messages, tools):
    """TRL also marks what follows the token at which the model stops, and that is taken off."""
    marked = tokenizer.apply_chat_template(
        messages,
        tools,
        chat_template=trl_template(f"{name}_training"),
        return_assistant_tokens_mask=True,
    )
    ids, mask = marked["input_ids"], list(marked["assistant_masks"])
    if name == "phi3":
        mask[-1] = 0  # EOS follows the last <|end|>.
    texts = tokenizer.batch_decode([[x] for x in ids])
    for i in range(1, len(ids)):
        # Gemma 4 writes an answer straight after the turn that the text beside a call has ended.
        is_last = mask[i + 1 : i + 2] != [1] or "".join(texts[i - 2 : i + 1]) == ".<turn|>\n"
        if texts[i] == "\n" and texts[i - 1].endswith(">") and is_last:
            mask[i] = 0
    return ids, mask


@pytest.mark.parametrize("setup", EVERY_SETUP, indirect=True)
def test_a_chat_has_the_templates_ids_and_only_the_assistant_is_a_target(setup, record_property):
    _, tokenizer, encode = setup
    refusals = []
    for case, messages, tools in table(tokenizer):
        text, options = rendered(tokenizer, messages, tools), Options(tools=tools or [])
        given = Input(messages, None, options.replace(assistant_only=True))
        if (only := encoded(encode, given, text, case, refusals)) is None:
            continue
        want = tokenizer.encode(text, add_special_tokens=False)
        alone = encode(Input(messages, None, options.replace(add_generation_prompt=False)))
        assert (alone.ids.tolist(), alone.is_target) == (want, None), case
        assert only.ids[: len(want)].tolist() == want, case
        assert tokenizer.decode(only.ids[len(want) :]) in ("", "<|user|>", "<|observation|>"), case
        own = "".join(turns(tokenizer, only.ids.tolist(), only.is_target))
        for message in messages if case != "same texts" else ():
            words = re.findall(r"[\w ?+,.]{4,}", message["content"].partition("<")[0])[:1]
            assert all((x.strip() in own) == (message["role"] == "assistant") for x in words), case
    record_property("cases", len(CHATS))
    record_property("refused", len(refusals))
    assert "one turn" not in refusals


@pytest.mark.slow
@pytest.mark.parametrize("setup", SETUPS, indirect=True)
def test_the_targets_are_those_that_trl_marks(setup):
    """TRL's variant may render other ids. Then we are given that variant too."""
    (name, tokenizer, encode), compared = setup, 0
    for case, messages, tools in table(tokenizer):
        options = Options(tools=tools or [], assistant_only=True)
        if rendered(tokenizer, messages, tools) is None:
            continue
        ids, mask = trl_targets(name, tokenizer, messages, tools)
        if (ours := encode(Input(messages, None, options))).ids.tolist() != ids:
            variant = options.replace(chat_template=trl_template(f"{name}_training"))
            ours = encode(Input(messages, None, variant))
        assert ours.ids.tolist() == ids, case
        assert turns(tokenizer, ids, ours.is_target) == turns(tokenizer, ids, mask), case
        compared += 1
    assert compared >= 9


@pytest.mark.slow
@pytest.mark.parametrize("setup", SETUPS, indirect=True)
def test_a_completion_of_messages_is_its_turns(setup):
    _, tokenizer, encode = setup
    for case, messages, tools in table(tokenizer):
        if rendered(tokenizer, messages, tools) is None or messages[-1]["role"] != "assistant":
            continue
        options = Options(tools=tools or [])
        whole = encode(Input(messages, None, options.replace(assistant_only=True)))
        spans = turns(tokenizer, whole.ids.tolist(), whole.is_target)
        last = encode(Input(messages[:-1], messages[-1:], options))
        assert last.ids.tolist() == whole.ids.tolist(), case
        [own] = turns(tokenizer, last.ids.tolist(), last.is_target)
        assert own == spans[-1] or (case == "text beside a call" and spans[-1].endswith(own)), case
        first = [message["role"] for message in messages].index("assistant")
        rest = encode(Input(messages[:first], messages[first:], options)).is_target.nonzero()[0]
        assert rest.tolist() == list(range(*whole.is_target.nonzero()[0][[0, -1]] + [0, 1])), case


@pytest.mark.parametrize("setup", EVERY_SETUP, indirect=True)
def test_a_reply_stands_where_the_finished_chat_has_it(setup, record_property):
    _, tokenizer, encode = setup
    refusals = []
    for case, (prompt, reply) in REPLIES.items():
        prefill = prompt[-1]["content"] if prompt[-1]["role"] == "assistant" else ""
        finished = [
            *prompt[: -1 if prefill else None],
            {"role": "assistant", "content": prefill + reply},
        ]
        text = rendered(tokenizer, finished, tools := tools_of(case, prompt))
        given = Input(prompt, reply, Options(tools=tools or []))
        if (ours := encoded(encode, given, text, case, refusals)) is None:
            continue
        stop = text.rindex(prefill + reply) + len(prefill + reply)
        start = len(text[: stop - len(reply)].rstrip(" "))
        want = tokenizer(text[:stop], add_special_tokens=False, return_offsets_mapping=True)
        assert ours.ids.tolist() == want["input_ids"], case
        assert ours.is_target.tolist() == [end > start for _, end in want["offset_mapping"]], case
    record_property("cases", len(REPLIES))
    record_property("refused", len(refusals))
    assert "word" not in refusals
