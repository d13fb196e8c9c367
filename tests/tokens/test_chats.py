"""Replies, what templates drop, and the ways in which messages are written."""

import asyncio

import numpy as np
import pytest
from support import vocabularies as make
from support.conversations import ASK, WEATHER, YES, calls, exchange, result, turn

from vllm_logits.plugin.frontend import chat_renderer
from vllm_logits.plugin.serving import tokenize
from vllm_logits.tokens import Input, Options, TokenError
from vllm_logits.tokens.inputs import read_content

THOUGHT = "<think>\nAdd them.\n</think>\n\n5"


def shown(setup, prompt, completion=None, **options):
    """The text, with its targets in brackets."""
    tokenizer, encode = setup
    tokens, text = encode(Input(prompt, completion, Options(**options))), ""
    marks = [False] * len(tokens.ids) if tokens.is_target is None else tokens.is_target.tolist()
    for token, before, now, after in zip(
        tokens.ids, [False, *marks], marks, [*marks[1:], False], strict=False
    ):
        text += "⟦" * (now and not before) + tokenizer.decode(token) + "⟧" * (now and not after)
    return text


def test_mistral_scores_the_word_with_its_space(sentencepiece):
    tokenizer, encode = sentencepiece
    for reply, want in (("Yes", ["▁Yes"]), ("2", ["▁", "2"])):
        tokens = encode(Input([ASK], reply))
        assert tokenizer.convert_ids_to_tokens(tokens.ids[tokens.is_target]) == want


@pytest.mark.parametrize(
    ("template", "completion", "options", "ending"),
    [
        ("qwen3_5_think", "Yes", {}, "assistant\n<think>\n\n</think>\n\n⟦Yes⟧"),
        ("qwen3_5_think", THOUGHT, {}, "assistant\n<think>\n⟦Add them.\n</think>\n\n5⟧"),
        ("qwen3", THOUGHT, {}, f"assistant\n⟦{THOUGHT}⟧"),
        ("qwen3", "Yes", {"add_eos": True}, "</think>\n\n⟦Yes<|im_end|>⟧\n"),
        ("qwen2_5", "Yes<|im_end|>", {}, "assistant\n⟦Yes<|im_end|>⟧"),
        ("qwen2_5", [YES], {}, "assistant\n⟦Yes, it is.<|im_end|>⟧\n"),
        (
            "qwen2_5",
            [ASK, YES],
            {},
            "hot?<|im_end|>\n<|im_start|>assistant\n⟦Yes, it is.<|im_end|>⟧\n",
        ),
        ("qwen2_5", None, {}, "hot?<|im_end|>\n<|im_start|>assistant\n"),
        ("qwen2_5", "No", {"generate": True}, "hot?<|im_end|>\n<|im_start|>assistant\n"),
        ("glm4_7", [YES], {}, "Yes, it is.<|user|>⟧"),
        ("llama3_1", " Yes\n", {}, "<|end_header_id|>\n\n⟦Yes⟧"),
        ("deepseek_r1_distill", THOUGHT, {"allow_dropped": True}, "⟦\n\n5⟧"),
    ],
)
def test_what_follows_a_question(with_trl_template, template, completion, options, ending):
    assert shown(with_trl_template(template), [ASK], completion, **options).endswith(ending)


def test_a_finished_chat_gets_no_generation_prompt_and_can_be_left_open(with_trl_template):
    setup = with_trl_template("qwen2_5")
    assert shown(setup, [ASK, YES]).endswith("Yes, it is.<|im_end|>\n")
    variables = {"continue_final_message": True}
    assert shown(setup, [ASK, YES], template_kwargs=variables).endswith("assistant\nYes, it is.")
    assert shown(setup, [ASK, YES], " So", generate=True).endswith("assistant\nYes, it is.")


def test_a_reply_whose_last_token_would_span_the_end_of_the_turn(with_trl_template):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ '\\n\\n' }}{% endfor %}"
    setup = with_trl_template("qwen2_5")
    assert setup[0].tokenize("Yes.\n\n")[-1] == ".ĊĊ"
    assert shown(setup, [ASK], "Yes.", chat_template=template).endswith("assistant:⟦ Yes.⟧")


def test_ids_follow_the_generation_prompt_unless_that_is_unclear(with_trl_template, gpt_oss):
    plain, thinking = map(with_trl_template, ("qwen2_5", "qwen3_5_think"))
    assert shown(plain, [ASK], plain[0].encode("Yes")).endswith("assistant\n⟦Yes⟧")
    assert shown(plain, [ASK, YES], plain[0].encode("!")).endswith("it is.⟦!⟧")
    rollout, answer = thinking[0].encode("So.</think>5"), thinking[0].encode("Yes")
    assert shown(thinking, [ASK], rollout).endswith("<think>\n⟦So.</think>5⟧")
    off = {"template_kwargs": {"enable_thinking": False}}
    assert shown(thinking, [ASK], answer, **off).endswith("</think>\n\n⟦Yes⟧")
    final = "<|channel|>final<|message|>Yes"
    assert shown(gpt_oss, [ASK], gpt_oss[0].encode(final)).endswith(f"assistant⟦{final}⟧")
    for setup in (thinking, with_trl_template("qwen3"), gpt_oss):
        with pytest.raises(TokenError, match="Give an answer as a text"):
            shown(setup, [ASK], setup[0].encode("Yes"))


@pytest.mark.parametrize(
    ("template", "messages", "options", "lost"),
    [
        ("deepseek_r1_distill", exchange("2 + 3?", THOUGHT), {}, "reasoning"),
        ("gemma4", exchange("2 + 3?", "<|channel>thought\nAdd.<channel|>5"), {}, "reasoning"),
        ("smollm2", exchange("2 + 3?", "5", reasoning="Add."), {}, "reasoning"),
        ("smollm2", [ASK, calls("Oslo")], {}, "tool calls"),
        ("qwen2_5", [ASK, calls("Oslo", reasoning="So."), result("Hot")], {}, "reasoning"),
        ("qwen3", [ASK, YES | {"channel": "analysis"}], {}, "the field 'channel'"),
        ("qwen3", [ASK, YES], {"template_kwargs": {"think": False}}, "the variable 'think'"),
        ("smollm2", [ASK, YES], {"tools": [WEATHER]}, "tools"),
        ("smollm2", [ASK, YES], {"documents": [{"text": "It is hot."}]}, "documents"),
        ("phi3", [ASK, YES, result("Hot"), YES], {}, "tool messages"),
        ("llama3_1", [ASK, calls("Oslo", content="Wait.")], {}, "text beside a tool call"),
        ("qwen3", [ASK, YES], {"template_kwargs": {"enable_thinkng": False}}, "the variable"),
        ("qwen3", [ASK, YES | {"tool_responses": [{"a": 1}]}], {}, "the field 'tool_responses'"),
    ],
)
@pytest.mark.parametrize("only", [False, True])
def test_what_a_template_drops_is_refused_until_allowed(
    with_trl_template, template, messages, options, lost, only
):
    _, encode = with_trl_template(template)
    options = Options(assistant_only=only, **options)
    with pytest.raises(TokenError, match=f"leaves out {lost}.*--chat-template.*--allow-dropped"):
        encode(Input(messages, None, options))
    [warning] = encode(Input(messages, None, options.replace(allow_dropped=True))).warnings
    assert f"leaves out {lost}" in warning


def test_what_is_harmless_is_a_warning(with_trl_template):
    _, encode = with_trl_template("qwen3")
    [warning] = encode(Input([*exchange("2 + 3?", THOUGHT), ASK, YES])).warnings
    assert "reasoning of earlier turns" in warning
    off = Options(template_kwargs={"enable_thinking": False})
    [warning] = with_trl_template("smollm2")[1](Input([ASK], None, off)).warnings
    assert "no switch enable_thinking" in warning
    with pytest.raises(TokenError, match="the variable 'enable_thinking'"):  # It would think.
        with_trl_template("deepseek_r1_distill")[1](Input([ASK], None, off))


@pytest.mark.parametrize(
    "answer",
    [
        turn("Assistant", "5", thinking="Add."),
        turn("gpt", "5", reasoning_content="Add."),
        {"from": "model", "value": "5", "reasoning": "Add."},
        turn("model", [{"type": "reasoning", "value": "Add."}, {"type": "text", "value": "5"}]),
        turn("assistant", [{"type": "thinking", "thinking": "Add."}, "5"]),
    ],
)
def test_the_ways_to_write_a_turn(with_trl_template, answer):
    text = shown(with_trl_template("qwen3"), [turn("Human", "2 + 3?"), answer], assistant_only=True)
    assert text.endswith(
        "2 + 3?<|im_end|>\n<|im_start|>assistant\n⟦<think>\nAdd.\n</think>\n\n5<|im_end|>⟧\n"
    )


@pytest.mark.parametrize(
    ("prompt", "completion", "cause"),
    [
        ([turn("narrator", "Once")], None, "is from 'narrator'"),
        ([ASK | {"images": ["a.png"]}], None, "has images.*chat"),
        ([ASK], [ASK | {"content": "Again?"}], "must begin with a turn of the assistant"),
        ([1, 2], [YES], "cannot follow token ids"),
        ([ASK, calls("Oslo")], "Hot", "cannot be continued"),
        ([ASK], "", "has no tokens"),
        (
            [ASK, turn("assistant", None, tool_calls=[{"name": "f", "arguments": "[1]"}])],
            None,
            "must be an object",
        ),
    ],
)
def test_bad_chats(with_trl_template, prompt, completion, cause):
    with pytest.raises(TokenError, match=cause):
        shown(with_trl_template("qwen3"), prompt, completion)


def test_a_template_is_told_the_date_that_is_given(with_trl_template):
    assert "Today Date: 03 Feb 2020" in shown(
        with_trl_template("llama3_2"), [ASK], date="2020-02-03"
    )


def test_a_template_that_takes_only_parts_gets_them(with_trl_template):
    text = shown(with_trl_template("smolvlm"), [ASK, YES], assistant_only=True)
    assert text.endswith(
        "Is it hot?<end_of_utterance>\nAssistant:⟦ Yes, it is.<end_of_utterance>⟧\n"
    )


def test_a_placeholder_without_its_image_is_refused(folder):
    tokenizer = make.byte_level("<|image|>{{ messages[0].content }}")
    [image] = tokenizer.encode("<|image|>")
    encode = make.encoder_of(make.save_model(folder / "seeing", tokenizer, image_token_id=image))
    for given in ([5, image, 6], "See <|image|>", [ASK]):
        with pytest.raises(TokenError, match=rf"{image} is a placeholder.*LLM\.chat"):
            encode(Input(given))


def test_chats_are_rendered_in_a_notebook_too(with_trl_template):
    async def cell():
        return shown(with_trl_template("qwen3"), [ASK], "Maybe so")

    assert asyncio.run(cell()).endswith("⟦Maybe so⟧")


@pytest.mark.parametrize("with_tools", [False, True])
def test_the_work_grows_in_step_with_a_chats_length(with_trl_template, monkeypatch, with_tools):
    _, encode = with_trl_template("qwen3")
    renderer = encode._chats._template.renderer
    render, counts = renderer.render, []
    monkeypatch.setattr(
        renderer, "render", lambda x, *rest: counts.append(len(x)) or render(x, *rest)
    )

    def messages_rendered(turns):
        step = [calls("Oslo"), result("Hot")] if with_tools else [YES, ASK]
        counts.clear()
        encode(Input([ASK, *step * turns, YES], None, Options(assistant_only=True)))
        return sum(counts)

    messages_rendered(2)
    assert messages_rendered(200) <= 10 * messages_rendered(20)


@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think", "qwen2_5"])
def test_reasoning_that_is_left_open_is_continued_in_one_block(with_trl_template, template):
    setup, prefilled = with_trl_template(template), [ASK, turn("assistant", "<think>\nLet me")]
    opening = "assistant\n<think>\nLet me"
    assert shown(setup, prefilled, " see").endswith(f"{opening}⟦ see⟧")
    assert shown(setup, prefilled, " see\n</think>\n\nNo").endswith(
        f"{opening}⟦ see\n</think>\n\nNo⟧"
    )
    assert shown(setup, prefilled, continue_final_message=True).endswith(opening)
    assert shown(setup, [ASK], "<think>\nLet me").replace("⟦", "").endswith(f"{opening}⟧")


def test_a_last_target_loses_no_reasoning_because_thanks_follow_it(with_trl_template):
    chat = [*exchange("2 + 3?", THOUGHT), turn("user", "Thanks")]
    assert "Add them" not in shown(with_trl_template("deepseek_r1_distill"), chat)
    assert "⟦5<|im_end|>⟧" in shown(with_trl_template("qwen3"), chat, assistant_only=True)
    with pytest.raises(TokenError, match="leaves out reasoning"):
        shown(with_trl_template("deepseek_r1_distill"), chat, assistant_only=True)


@pytest.mark.parametrize("texts", [["Hi"], ["Hi", "there"]])
def test_one_content_of_parts_leaves_the_others_as_they_are(with_trl_template, texts):
    chat = [turn("system", "Be brief."), turn("user", [{"type": "text", "text": x} for x in texts])]
    assert "system\nBe brief.<turn|>" in shown(with_trl_template("gemma4_v2"), chat)


def test_gpt_oss_takes_empty_parts_and_its_default_effort(gpt_oss):
    empty = shown(gpt_oss, exchange("Hi", [{"type": "text", "text": ""}]))
    assert empty.endswith("Hi<|end|><|start|>assistant<|channel|>final<|message|><|return|>")
    assert (
        shown(gpt_oss, exchange("Hi", ""), template_kwargs={"reasoning_effort": "medium"}) == empty
    )


def test_messages_as_pandas_reads_them(with_trl_template):
    setup, [call] = with_trl_template("qwen3"), calls("Oslo")["tool_calls"]
    calling = turn("assistant", None, tool_calls=np.array([call | {"id": 1}]))
    messages = read_content(np.array([ASK, calling, result("Hot") | {"tool_call_id": 1}]), "It")
    assert shown(setup, messages) == shown(setup, [ASK, calls("Oslo"), result("Hot")])


def test_a_template_from_a_request_is_not_run_unless_it_is_trusted(with_trl_template, monkeypatch):
    renderer, ran = with_trl_template("qwen3")[1].new_renderer()._renderer, []
    monkeypatch.setattr(
        "transformers.utils.chat_template_utils._compile_jinja_template", ran.append
    )
    encode = chat_renderer.encoder_of(renderer, trusts_requests=False)
    with pytest.raises(TokenError, match="--trust-request-chat-template"):
        encode(Input([ASK], "Yes", Options(chat_template="{{ messages }}")))
    assert ran == []


@pytest.mark.parametrize("as_chat", [False, True])
def test_a_text_past_a_servers_limit_is_refused_before_it_is_tokenized(
    with_trl_template, monkeypatch, as_chat
):
    _, encode = with_trl_template("qwen3")
    text = "a" * 11 * encode.texts.tokenizer.max_chars_per_token
    monkeypatch.setattr(type(encode), "__call__", lambda *_: pytest.fail("It was tokenized."))
    pair = [[turn("user", text)] if as_chat else text, None]
    with pytest.raises(ValueError, match="max_tokenize_tokens, which is 10"):
        asyncio.run(tokenize.encode_pairs(encode, [pair], 10))
