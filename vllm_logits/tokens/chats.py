"""Turns a chat, and what follows it, into ids and targets.

A reply is always rendered by the template, as a part of the finished chat. Adding it to the
generation prompt would miss what the template puts before it: a space on Mistral, a channel on
gpt-oss, and a closed thinking block on Qwen3.5.
"""

import dataclasses
import datetime

import numpy as np

from vllm_logits.tokens.dropped import DropCheck
from vllm_logits.tokens.inputs import (
    NO_TOKENS,
    Input,
    Options,
    Renderer,
    TokenError,
    Tokens,
    Warnings,
    is_ids,
    is_messages,
)
from vllm_logits.tokens.markers import CLOSES_REASONING, missing_closer, opens_reasoning
from vllm_logits.tokens.messages import Chat, read_chat, read_tools
from vllm_logits.tokens.rendering import Template
from vllm_logits.tokens.replies import ReplyFinder, with_reply
from vllm_logits.tokens.texts import TextEncoder
from vllm_logits.tokens.turns import Span, TurnFinder

ANSWER_REPLACED = "--generate replaced an answer that the record had"
_SWITCHES = ("add_generation_prompt", "continue_final_message")


class ChatEncoder:
    def __init__(self, renderer: Renderer, texts: TextEncoder) -> None:
        self._template = template = Template(renderer, texts)
        self._check, self._turns = DropCheck(template), TurnFinder(template)
        self._replies = ReplyFinder(template)

    def __call__(self, given: Input) -> Tokens:
        warnings: Warnings = {}
        return dataclasses.replace(self._encode(given, warnings), warnings=warnings)

    def _encode(self, given: Input, warnings: Warnings) -> Tokens:
        chat, completion = read_chat(given.prompt, given.completion), given.completion
        options = _completed(given.options)
        if options.generate:
            return self._alone(*_unanswered(chat, completion, options, warnings), warnings)
        if isinstance(completion, str):
            return self._with_text(chat, completion, options, warnings)
        if is_ids(completion):
            return self._with_ids(chat, completion, options, warnings)
        if is_messages(completion) or options.assistant_only:
            return self._with_turns(chat, options, warnings)
        return self._alone(chat, options, warnings)

    def _alone(self, chat: Chat, options: Options, warnings: Warnings) -> Tokens:
        opens_turn = options.add_generation_prompt
        if opens_turn is None:
            opens_turn = chat.messages[-1]["role"] != "assistant"
        if not options.continue_final_message:
            ids = self._template.ids(chat.messages, options, opens_turn)
            self._check(chat, options, opens_turn, warnings)
            return Tokens.of(np.array(ids))
        if opens_turn or chat.messages[-1]["role"] != "assistant":
            raise TokenError(
                "continue_final_message needs a last message of the assistant, and no "
                "add_generation_prompt. Remove one of them."
            )
        finished = dataclasses.replace(chat, messages=with_reply(chat.messages, ""))
        rendering = self._template.rendering(finished.messages, options)
        self._check(finished, options, False, warnings)
        return Tokens.of(self._replies.open_ended(chat.messages, "", options, rendering))

    def _with_text(self, chat: Chat, text: str, options: Options, warnings: Warnings) -> Tokens:
        if not text:
            raise TokenError(NO_TOKENS.format("completion"))
        finished = dataclasses.replace(chat, messages=with_reply(chat.messages, text))
        rendering = self._template.rendering(finished.messages, options)
        look_empty = self._check(finished, options, False, warnings)
        # Reasoning moves what the template writes before the content, so the whole turn is scored.
        has_reasoning = chat.messages[-1]["role"] != "assistant" and (
            CLOSES_REASONING.search(text) or missing_closer(text)
        )
        if has_reasoning or options.add_eos:
            turn = [len(finished.messages) - 1]
            ids, spans = self._turns.find(finished.messages, options, rendering, turn, look_empty)
        if has_reasoning:
            first = spans[0][0]
        else:
            first = self._replies.first_token(chat.messages, options, rendering)
        if options.add_eos:
            return _with_targets(ids, [(first, spans[-1][1])])
        ids = self._replies.open_ended(chat.messages, text, options, rendering)
        return Tokens.of(ids[:first], ids[first:])

    def _with_ids(self, chat: Chat, ids: list[int], options: Options, warnings: Warnings) -> Tokens:
        """The ids follow the generation prompt, as those that the model generated do."""
        continues = chat.messages[-1]["role"] == "assistant"
        ending = {"add_generation_prompt": not continues, "continue_final_message": continues}
        prompt = self._alone(chat, options.replace(**ending), warnings).ids.tolist()
        tokens, spell = Tokens.of(prompt, ids), self._template.vocabulary.spell
        if continues:
            return tokens
        opened, before = spell(prompt), self._replies.context(chat.messages, options)
        gap = before[len(opened) :].strip() if before.startswith(opened) else b""
        if gap or opens_reasoning(opened):
            reply = spell(ids).decode(errors="replace")
            fills_gap = (first := spell(ids[:1]).strip()) and gap.startswith(first)
            if not (fills_gap or CLOSES_REASONING.search(reply)):
                raise TokenError(
                    "Under this chat template, reasoning or a channel comes before an answer, so "
                    "it is unclear where a completion of token ids belongs. Give an answer as a "
                    "text. For ids that the model generated, give their prompt as ids too."
                )
        return tokens

    def _with_turns(self, chat: Chat, options: Options, warnings: Warnings) -> Tokens:
        if options.add_generation_prompt or options.continue_final_message:
            raise TokenError(f"Only whole turns can be targets. Remove {' and '.join(_SWITCHES)}.")
        messages = chat.messages
        first = chat.num_prompt if chat.num_prompt < len(messages) else 0
        turns = [i for i in range(first, len(messages)) if messages[i]["role"] == "assistant"]
        if options.assistant_only:
            turns = [turn for turn in turns if turn not in chat.untrained]
        else:  # All that lies between them is a target too.
            turns = sorted({turns[0], turns[-1]})
        if turns[:1] == [0]:
            warnings["A chat opens with the assistant; that turn has no rows"] = ""
            del turns[0]
        if not turns:
            raise TokenError("The chat has no turn of the assistant to learn from, and so no rows.")
        rendering = self._template.rendering(messages, options)
        look_empty = self._check(chat, options, False, warnings)
        if turns[-1] < len(messages) - 1:
            # The last target's reasoning counts as an earlier turn's only if the template has any.
            up_to_it = dataclasses.replace(chat, messages=messages[: turns[-1] + 1])
            self._check(up_to_it, options, False, warnings)
        ids, spans = self._turns.find(messages, options, rendering, turns, look_empty)
        if not options.assistant_only:
            spans = [(spans[0][0], spans[-1][1] if turns[-1] == len(messages) - 1 else len(ids))]
        return _with_targets(ids, spans)


def _completed(options: Options) -> Options:
    """Fixes the date, so that all renderings agree, and reads the tools and switches."""
    variables = dict(options.template_kwargs)
    switches = {name: bool(variables.pop(name)) for name in _SWITCHES if name in variables}
    date = options.date or datetime.date.today().isoformat()
    tools = read_tools(options.tools)
    return options.replace(date=date, tools=tools, template_kwargs=variables, **switches)


def _unanswered(
    chat: Chat, completion: object, options: Options, warnings: Warnings
) -> tuple[Chat, Options]:
    """Removes the answer that the model is to give anew. A prefill stays."""
    messages = chat.messages[: chat.num_prompt]
    is_prefilled = isinstance(completion, str) and messages[-1]["role"] == "assistant"
    continues = options.continue_final_message or is_prefilled
    while messages and messages[-1]["role"] == "assistant" and not continues:
        messages.pop()
    if not messages:
        raise TokenError("The chat has no message to answer.")
    if completion is not None or len(messages) < len(chat.messages):
        warnings[ANSWER_REPLACED] = ""
    ending = {"add_generation_prompt": not continues, "continue_final_message": continues}
    return dataclasses.replace(chat, messages=messages), options.replace(**ending)


def _with_targets(ids: list[int], spans: list[Span]) -> Tokens:
    is_target = np.zeros(len(ids), bool)
    for first, stop in spans:
        is_target[first:stop] = True
    first = int(is_target.argmax()) if is_target.any() else len(ids)
    context, rest = np.split(np.array(ids), [first])
    return dataclasses.replace(Tokens.of(context, rest), is_target=is_target)
