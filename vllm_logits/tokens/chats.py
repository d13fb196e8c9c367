"""Turns a chat and its completion into ids and targets, with a method for each kind of completion.

A text completion is always rendered by the template, as a part of the finished chat. Appending it
to the generation prompt would miss what the template puts before an answer: a space on Mistral, a
channel on gpt-oss, and a closed thinking block on Qwen3.5.
"""

import dataclasses
import datetime

import numpy as np

from vllm_logits.tokens import replies
from vllm_logits.tokens.dropped import check_dropped
from vllm_logits.tokens.inputs import NO_TOKENS, Input, Options, TokenError, Tokens, is_ids
from vllm_logits.tokens.markers import CLOSES_REASONING, missing_closer, opens_reasoning
from vllm_logits.tokens.messages import Chat, read_chat, read_tools
from vllm_logits.tokens.rendering import Template
from vllm_logits.tokens.turns import Span, TurnFinder

ANSWER_REPLACED = "--generate replaced an answer that the record had"
_SWITCHES = ("add_generation_prompt", "continue_final_message")


class ChatEncoder:
    def __init__(self, template: Template) -> None:
        self._template, self._turns = template, TurnFinder(template)

    def __call__(self, given: Input) -> Tokens:
        chat, completion = read_chat(given.prompt, given.completion), given.completion
        options = _normalized(given.options)
        if options.generate:
            tokens = self._alone(*_without_answer(chat, completion, options))
        elif isinstance(completion, str):
            tokens = self._with_text(chat, completion, options)
        elif is_ids(completion):
            tokens = self._with_ids(chat, completion, options)
        elif completion is not None or options.assistant_only:
            tokens = self._with_turns(chat, options)
        else:
            tokens = self._alone(chat, options)
        return dataclasses.replace(tokens, warnings=chat.warnings)

    def _alone(self, chat: Chat, options: Options) -> Tokens:
        """Encodes a chat that has no completion, and so no targets."""
        template, is_answered = self._template, chat.messages[-1]["role"] == "assistant"
        if options.add_generation_prompt is None:
            options = options.replace(add_generation_prompt=not is_answered)
        if not options.continue_final_message:
            ids = template.ids(chat.messages, options)
            check_dropped(template, chat, options)
            return Tokens.of(np.array(ids))
        if options.add_generation_prompt or not is_answered:
            raise TokenError(
                "continue_final_message needs a last message of the assistant, and no "
                "add_generation_prompt. Remove one of them."
            )
        finished = chat._replace(messages=replies.with_reply(chat.messages, ""))
        rendering = template.render(finished.messages, options)
        check_dropped(template, finished, options)
        return Tokens.of(replies.ids_through(template, chat.messages, "", options, rendering))

    def _with_text(self, chat: Chat, text: str, options: Options) -> Tokens:
        """Encodes a chat with `text` as the assistant's reply, whose tokens are the targets."""
        if not text:
            raise TokenError(NO_TOKENS.format("completion"))
        template, options = self._template, options.replace(add_generation_prompt=False)
        finished = chat._replace(messages=replies.with_reply(chat.messages, text))
        rendering = template.render(finished.messages, options)
        dropped = check_dropped(template, finished, options)
        # Reasoning changes what the template writes before the answer, so the whole turn is scored.
        has_reasoning = chat.messages[-1]["role"] != "assistant" and (
            CLOSES_REASONING.search(text) or missing_closer(text)
        )
        if has_reasoning or options.add_eos:
            turn = [len(finished.messages) - 1]
            ids, spans = self._turns.find(finished.messages, options, rendering, turn, dropped)
        if has_reasoning:
            first = spans[0][0]
        else:
            first = replies.start_of(template, chat.messages, options, rendering)
        if options.add_eos:
            return _with_targets(ids, [(first, spans[-1][1])])
        ids = replies.ids_through(template, chat.messages, text, options, rendering)
        return Tokens.of(ids[:first], ids[first:])

    def _with_ids(self, chat: Chat, ids: list[int], options: Options) -> Tokens:
        """Puts the ids directly after the generation prompt, as if the model had generated them."""
        continues = chat.messages[-1]["role"] == "assistant"
        prompt = self._alone(chat, _for_generation(options, continues)).ids.tolist()
        tokens, spell = Tokens.of(prompt, ids), self._template.vocabulary.spell
        if continues:
            return tokens
        # `gap` is what the template writes between the generation prompt and an answer, such as
        # gpt-oss's channel. The ids must begin with that, or else show where reasoning ends.
        opened, options = spell(prompt), options.replace(add_generation_prompt=False)
        before, _ = replies.frame(self._template, chat.messages, options)
        gap = before[len(opened) :].strip() if before.startswith(opened) else b""
        if gap or opens_reasoning(opened):
            fills_gap = (first := spell(ids[:1]).strip()) and gap.startswith(first)
            if not (fills_gap or CLOSES_REASONING.search(spell(ids).decode(errors="replace"))):
                raise TokenError(
                    "Under this chat template, reasoning or a channel comes before an answer, so "
                    "it is unclear where a completion of token ids belongs. Give an answer as a "
                    "text. For ids that the model generated, give their prompt as ids too."
                )
        return tokens

    def _with_turns(self, chat: Chat, options: Options) -> Tokens:
        """Makes targets of a completion of messages, or of only the assistant's turns."""
        if options.add_generation_prompt or options.continue_final_message:
            raise TokenError(f"Only whole turns can be targets. Remove {' and '.join(_SWITCHES)}.")
        template, messages = self._template, chat.messages
        first = chat.num_prompt if chat.num_prompt < len(messages) else 0
        turns = [i for i in range(first, len(messages)) if messages[i]["role"] == "assistant"]
        if options.assistant_only:
            turns = [turn for turn in turns if turn not in chat.untrained]
        else:  # Everything between the first turn and the last is a target, so two turns suffice.
            turns = sorted({turns[0], turns[-1]})
        if turns[:1] == [0]:
            chat.warnings["A chat opens with the assistant; that turn has no rows"] = ""
            del turns[0]
        if not turns:
            raise TokenError("The chat has no turn of the assistant to learn from, and so no rows.")
        rendering = template.render(messages, options)
        dropped = check_dropped(template, chat, options)
        if (stop := turns[-1] + 1) < len(messages):
            # That check lets an earlier turn lose its reasoning. Checking again with the last
            # target at the end of the chat refuses a template that keeps no reasoning at all.
            check_dropped(template, chat._replace(messages=messages[:stop]), options)
        ids, spans = self._turns.find(messages, options, rendering, turns, dropped)
        if not options.assistant_only:
            spans = [(spans[0][0], spans[-1][1] if stop == len(messages) else len(ids))]
        return _with_targets(ids, spans)


def _normalized(options: Options) -> Options:
    """Pins the date so that all renderings agree, reads the tools, and finds the `_SWITCHES`."""
    variables = dict(options.template_kwargs)
    switches = {name: bool(variables.pop(name)) for name in _SWITCHES if name in variables}
    date = options.date or datetime.date.today().isoformat()
    tools = read_tools(options.tools)
    return options.replace(date=date, tools=tools, template_kwargs=variables, **switches)


def _for_generation(options: Options, continues: bool) -> Options:
    """Returns options that leave the last message open if `continues`, or else open a new turn."""
    return options.replace(add_generation_prompt=not continues, continue_final_message=continues)


def _without_answer(chat: Chat, completion: object, options: Options) -> tuple[Chat, Options]:
    """Removes the answer that the model will generate anew, but keeps a prefilled start of it."""
    messages = chat.messages[: chat.num_prompt]
    is_prefilled = isinstance(completion, str) and messages[-1]["role"] == "assistant"
    continues = options.continue_final_message or is_prefilled
    while messages and messages[-1]["role"] == "assistant" and not continues:
        messages.pop()
    if not messages:
        raise TokenError("The chat has no message to answer.")
    if completion is not None or len(messages) < len(chat.messages):
        chat.warnings[ANSWER_REPLACED] = ""
    return chat._replace(messages=messages), _for_generation(options, continues)


def _with_targets(ids: list[int], spans: list[Span]) -> Tokens:
    is_target = np.zeros(len(ids), bool)
    for first, stop in spans:
        is_target[first:stop] = True
    # `Tokens.of` refuses a chat that has no target, or no token before its first target.
    first = int(is_target.argmax()) if is_target.any() else len(ids)
    return dataclasses.replace(Tokens.of(*np.split(np.array(ids), [first])), is_target=is_target)
