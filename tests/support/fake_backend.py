"""A `Backend` with no engine, for tests of what happens around the model.

transformers computes the hidden states, and `Head.view` makes the rows. So a test of the values
themselves belongs on a real engine.
"""

import contextlib
import dataclasses

import torch
import transformers

from vllm_logits import Head, Logits
from vllm_logits.client.replies import Choice
from vllm_logits.logits import position_fields
from vllm_logits.request.options import given_options
from vllm_logits.request.spec import prompt_positions
from vllm_logits.scoring import identity
from vllm_logits.scoring.backend import Backend
from vllm_logits.tokens import Encoder


class FakeBackend(Backend):
    """`refusal` may return an error for a request. `requests` lists those that it has taken."""

    def __init__(self, model, max_model_len=256, refusal=lambda request: None):
        self._model = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        self._head = Head(self._model.lm_head.weight.detach())
        self._encode = Encoder(lambda: transformers.AutoTokenizer.from_pretrained(model))
        self.max_model_len, self.vocab_size = max_model_len, self._head.vocab_size
        self._refusal, self.requests = refusal, []

    def tokenize(self, inputs):
        return list(map(self._encode, inputs))

    def prefill(self, requests):
        for request in requests:
            self.requests.append(request)
            ids, view = list(map(int, request.prompt)), request.view
            positions = list(prompt_positions(view, len(ids)))
            targets = [[*ids, -100][position + 1] for position in positions]
            if view.next_ids:  # The last position has one row for each of these targets.
                targets[-len(view.next_ids) :] = view.next_ids
            states = self._hidden(ids)[positions]
            yield self._refusal(request) or self._rows(states, positions, targets, view)

    def generate(self, requests):
        """It samples at temperature 1, and ignores all options but `seed` and `max_tokens`."""
        for prompt, sampling, view in requests:
            generator, answer = torch.Generator().manual_seed(sampling.get("seed", 0)), []
            for _ in range(sampling["max_tokens"]):
                states = self._hidden(prompt + answer)[len(prompt) - 1 :]
                chances = self._head(states[-1]).softmax(0)
                answer.append(chances.multinomial(1, generator=generator).item())
            rows = view and self._rows(states, range(len(answer)), answer, view)
            facts = {"index": 0, "text": "", "finish_reason": "length", "processed_logits": None}
            yield Choice(token_ids=answer, logits=rows, **facts)

    def head(self):
        return self._head

    def observe(self):
        return identity.observed(self.prefill(identity.probes(self.max_model_len)), {})

    @torch.no_grad()
    def _hidden(self, ids):
        return self._model.model(torch.tensor([ids])).last_hidden_state[0]

    def _rows(self, states, positions, targets, view):
        arrays = {"hidden": states, "target_ids": torch.tensor(targets)}
        where = position_fields(torch.tensor(positions), 0)
        rows = Logits(vocab_size=self.vocab_size, head_id=self._head.id, **arrays, **where)
        everywhere = dataclasses.replace(view, start=0, spans=None, next_ids=None)
        return self._head.view(rows, **given_options(everywhere))


def use_in_commands(monkeypatch):
    """Makes the commands, forked ones too, run on a fake where they would start an engine."""
    from vllm_logits.cli import dump, engine

    def running(args):
        return contextlib.nullcontext(FakeBackend(args.model, args.max_model_len or 512))

    monkeypatch.setattr(engine, "running", running)
    monkeypatch.setattr(dump, "EngineBackend", lambda fake: fake)
