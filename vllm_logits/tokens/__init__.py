"""Turns texts, chats and completions into token ids and targets. No other code does that.

A *target* is a token that a row should predict. docs/tokens.md states the rule.

    inputs     what goes in (`Input`, `Options`) and what comes out (`Tokens`)
    encoder    the entry point, which hands an input to `texts` or `chats`
    texts      special tokens, and where a completion begins in a text
    messages   the ways in which data sets write messages and tools, brought into one form
    chats      decides what of a chat is rendered and what is a target; `rendering` runs it
    markers    puts marker words into a chat, to see where a template puts each part
    dropped    finds the parts of a chat that a template leaves out
    replies    finds where a text reply begins and ends
    turns      finds the assistant's turns; `boundaries` learns how a template delimits them
    media      refuses the tokens that stand for images and sound

Chat templates are run by a `Renderer`. vLLM's is in `plugin/frontend/chat_renderer.py`.
"""

from vllm_logits.tokens.encoder import Encoder
from vllm_logits.tokens.inputs import Input, Options, TokenError, Tokens, Warnings

__all__ = ["Encoder", "Input", "Options", "TokenError", "Tokens", "Warnings"]
