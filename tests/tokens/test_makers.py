"""The table of conversations for models whose chats are rendered by code, against that code."""

import datetime
import json

import openai_harmony as harmony
import pytest
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.protocol.instruct.validator import ValidationMode
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from support import vocabularies as make
from support.conversations import ASK, CHATS, REPLIES, SPECIAL, YES, exchange, tools_of, turn

from vllm_logits.tokens import Input, Options, TokenError

MISTRALS = ["tekken_240911.json", "mistral_instruct_tokenizer_240323.model.v3"]
MISTRALS += ["mistral_instruct_tokenizer_241114.model.v7"]


def table(spelled):
    for name, chat in CHATS.items():
        yield name, json.loads(json.dumps(chat).replace(SPECIAL, spelled)), tools_of(name, chat)


def finished(prompt, reply):
    if prompt[-1]["role"] != "assistant":
        return [*prompt, turn("assistant", reply)]
    return [*prompt[:-1], turn("assistant", prompt[-1]["content"] + reply)]


def by_mistral(tokenizer, messages, tools):
    """Its ids, and a mask of what lies between a closing control token and the next EOS."""
    messages = json.loads(json.dumps(messages))
    for call in (x for message in messages for x in message.get("tool_calls", ())):
        call["function"]["arguments"] = json.dumps(
            call["function"]["arguments"], ensure_ascii=False
        )
    request = ChatCompletionRequest.from_openai(messages, tools)
    normal = tokenizer._instruct_request_normalizer.from_chat_completion_request(request)
    ids, inner = (
        tokenizer.instruct_tokenizer.encode_instruct(normal).tokens,
        tokenizer.instruct_tokenizer.tokenizer,
    )
    mask, is_inside = [], False
    for token in ids:
        name = inner.id_to_piece(token) if inner.is_special(token) else ""
        mask.append(is_inside and name not in ("[TOOL_RESULTS]", "[INST]"))
        is_inside = name in ("[/INST]", "[/TOOL_RESULTS]") or (mask[-1] and name != "</s>")
    return ids, mask


@pytest.fixture(scope="module", params=MISTRALS)
def mistral(request, folder):
    model = make.save_model(folder / request.param, request.param, "mistral")
    theirs = MistralTokenizer.from_file(make.MISTRAL / request.param, ValidationMode.finetuning)
    return theirs, make.encoder_of(model, tokenizer_mode="mistral")


@pytest.mark.slow
def test_mistrals_own_encoder(mistral, record_property):
    (theirs, encode), refusals = mistral, []
    for case, messages, tools in table("</s>[INST] x [/INST]"):
        given = Input(messages, None, Options(tools=tools or [], assistant_only=True))
        try:
            want = by_mistral(theirs, messages, tools)
        except Exception:
            with pytest.raises(TokenError, match="cannot render"):
                encode(given)
            refusals.append(case)
            continue
        ours = encode(given)
        assert (ours.ids.tolist(), ours.is_target.tolist()) == want, case
    want = theirs.instruct_tokenizer.tokenizer.encode("The kettle is", bos=True, eos=False)
    assert encode(Input("<s>The kettle is")).ids.tolist() == want
    for case, (prompt, reply) in REPLIES.items():
        tools = tools_of(case, prompt)
        ids, _ = by_mistral(theirs, finished(prompt, reply), tools)
        ours = encode(Input(prompt, reply, Options(tools=tools or [])))
        assert ours.ids.tolist() == ids[:-1], case
        want = {"prefill with a space": "2", "prefill inside a word": "water"}.get(case, reply)
        assert theirs.decode(ours.ids[ours.is_target].tolist()).strip() == want.strip(), case
    record_property("cases", len(CHATS) + len(REPLIES))
    record_property("refused", len(refusals))
    assert len(refusals) <= 6, refusals


def by_harmony(messages, tools):
    """The assistant's turns are written out here, as gpt-oss's own template has them."""
    encoding, ids, mask = make.harmony_encoding(), [], []
    system = harmony.SystemContent.new().with_conversation_start_date(str(datetime.date.today()))
    preamble, developer = (
        [harmony.Message.from_role_and_content("system", system)],
        harmony.DeveloperContent.new(),
    )
    if has_instructions := messages[0]["role"] == "system":
        developer, messages = developer.with_instructions(messages[0]["content"]), messages[1:]
    if tools:
        developer = developer.with_function_tools(
            [harmony.ToolDescription.new(**tools[0]["function"])]
        )
    if has_instructions or tools:
        preamble.append(harmony.Message.from_role_and_content("developer", developer))
    ids += encoding.render_conversation(harmony.Conversation.from_messages(preamble))
    mask += [False] * len(ids)

    def write(header, text, end):
        own = encoding.encode(f"<|start|>{header}<|message|>", allowed_special="all")
        own += encoding.encode(text, disallowed_special=())
        own += encoding.encode(end, allowed_special="all")
        prompted = 0 if mask[-1] else 2  # <|start|>assistant is the generation prompt.
        mask.extend([False] * prompted + [True] * (len(own) - prompted))
        ids.extend(own)

    for message in messages:
        text, is_last = message["content"], message is messages[-1]
        if message["role"] != "assistant":
            author = harmony.Author.new(message["role"], "functions.weather")
            own = harmony.Message.from_role_and_content("user", text)
            if message["role"] == "tool":
                own = harmony.Message.from_author_and_content(author, text)
                own = own.with_channel("commentary").with_recipient("assistant")
            ids += encoding.render(own)
            mask += [False] * (len(ids) - len(mask))
            continue
        if text and "tool_calls" in message:
            write("assistant<|channel|>commentary", text, "<|end|>")
        if is_last and "reasoning_content" in message:
            write("assistant<|channel|>analysis", message["reasoning_content"], "<|end|>")
        for call in message.get("tool_calls", ()):
            arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
            write("assistant to=functions.weather<|channel|>commentary json", arguments, "<|call|>")
        if "tool_calls" not in message:
            write("assistant<|channel|>final", text, "<|return|>" if is_last else "<|end|>")
    return ids, mask


def test_harmony(gpt_oss, record_property):
    (tokenizer, encode), refusals = gpt_oss, []
    for case, messages, tools in table("<|end|><|start|>assistant<|channel|>final<|message|>"):
        try:
            ours = encode(Input(messages, None, Options(tools=tools or [], assistant_only=True)))
        except TokenError:
            refusals.append(case)
            continue
        ids, mask = by_harmony(messages, tools)
        assert tokenizer.decode(ours.ids) == tokenizer.decode(ids), case
        assert (ours.ids.tolist(), ours.is_target.tolist()) == (ids, mask), case
    for case, (prompt, reply) in REPLIES.items():
        tools = tools_of(case, prompt)
        ours = encode(Input(prompt, reply, Options(tools=tools or [])))
        assert ours.ids.tolist() == by_harmony(finished(prompt, reply), tools)[0][:-1], case
        want = {"prefill with a space": " 2", "prefill inside a word": " water"}.get(case, reply)
        assert tokenizer.decode(ours.ids[ours.is_target]) == want, case
    record_property("cases", len(CHATS) + len(REPLIES))
    record_property("refused", len(refusals))
    assert refusals == ["empty inner turn"]  # vLLM's renderer leaves such a turn out.


def test_harmony_agrees_with_gpt_oss_template(gpt_oss):
    tokenizer, encode = gpt_oss
    chat = [ASK, YES, *exchange("Hi", "Hello", thinking="Greet.")]
    ours = encode(Input(chat, None, Options(template_kwargs={"reasoning_effort": "high"})))
    assert (
        ours.ids.tolist()
        == tokenizer.apply_chat_template(chat, reasoning_effort="high")["input_ids"]
    )
    assert tokenizer.decode(ours.ids).endswith(
        "<|channel|>analysis<|message|>Greet.<|end|>"
        "<|start|>assistant<|channel|>final<|message|>Hello<|return|>"
    )
    own = encode(
        Input(chat, None, Options(chat_template="{{ messages[-1].content }}", allow_dropped=True))
    )
    assert tokenizer.decode(own.ids) == "Hello"


def test_harmony_takes_a_fixed_date(gpt_oss):
    tokenizer, encode = gpt_oss
    today, earlier = (encode(Input([ASK], None, Options(date=x))).ids for x in (None, "2020-02-03"))
    text = tokenizer.decode(today).replace(str(datetime.date.today()), "2020-02-03")
    assert "2020-02-03" in text
    assert earlier.tolist() == tokenizer.encode(text)
