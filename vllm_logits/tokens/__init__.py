"""Turns texts, chats and completions into token ids and targets. No other code does that.

A *target* is a token that a row of logits should predict. docs/tokens.md states the rule.
The files are best read in this order:

    inputs      defines what goes in (`Input`, `Options`) and what comes out (`Tokens`)
    encoder     is the entry point, which passes an input to `texts` or `chats`
    texts       adds special tokens to a text, and finds where its completion begins
    messages    converts the message formats of data sets into that of vLLM's chat route
    chats       decides which messages are rendered, and which tokens are targets
    rendering   runs the chat template through a `Renderer`, and maps bytes to tokens
    markers     explains marker words, on which the next four files rely
    dropped     finds the parts of a chat that the template leaves out
    replies     finds where a text completion begins and ends in the rendered chat
    boundaries  learns what the template writes to start and to end an assistant turn
    turns       uses those boundaries to find the assistant's turns in a real chat
    media       refuses the placeholder tokens of images, video and audio
"""

from vllm_logits.tokens.encoder import Encoder
from vllm_logits.tokens.inputs import Input, Options, TokenError, Tokens, Warnings

__all__ = ["Encoder", "Input", "Options", "TokenError", "Tokens", "Warnings"]
