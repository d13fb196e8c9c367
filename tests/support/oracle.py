"""Checks our rows against the logits that transformers computes in float32."""

import contextlib

import torch
import transformers

TOLERANCE = 1e-4  # This is relative to the largest absolute logit.
ARRAY_OF = {
    "dense": "dense",
    "top_k": "top_ids",
    "gather": "gathered",
    "sample": "sample_ids",
    "max_pool": "pooled",
    "hidden": "hidden",
    "layers": "residuals",
}


class Oracle:
    def __init__(self, model, loader=transformers.AutoModelForCausalLM):
        self.model = loader.from_pretrained(model, dtype=torch.float32)
        # Only eager attention applies a soft cap, so we use it only for such models. In some
        # releases of transformers, it adds Falcon's ALiBi twice.
        if getattr(self.model.config, "attn_logit_softcapping", None):
            self.model.set_attn_implementation("eager")

    def logits(self, token_ids, lens=None):
        """With `lens`, that layer takes the place of the last one, as the final norm's input."""
        with torch.no_grad(), contextlib.ExitStack() as hooks:
            if lens is not None:
                states = self.layers(token_ids)[None, :, lens]
                hooks.enter_context(self._final_norm.register_forward_pre_hook(lambda *_: states))
            return self.model(torch.tensor([token_ids])).logits[0]

    def layers(self, token_ids):
        """Returns [tokens, blocks + 1, hidden]. transformers' own last entry is after the norm."""
        last = []
        hook = self._final_norm.register_forward_pre_hook(lambda _, args: last.append(args[0]))
        with torch.no_grad(), hook:
            output = self.model(torch.tensor([token_ids]), output_hidden_states=True)
        return torch.stack([*output.hidden_states[:-1], *last], 2)[0]

    @property
    def _final_norm(self):
        children = dict(self.model.base_model.named_children())
        [norm] = (children[x] for x in ("norm", "final_layernorm", "ln_f") if x in children)
        return norm

    def check_prompt(self, got, token_ids, view, is_old=False):
        """`is_old` says that the rows may be from a release without `tail_logprobs`."""
        positions = prompt_positions(view, len(token_ids))
        assert (got.start, got.positions.tolist()) == (positions[0], positions)
        want, targets = self.logits(token_ids, view.get("lens"))[positions], [*token_ids[1:], -100]
        self.check_residuals(got, token_ids, positions, view)
        self._check_hidden(got, want)
        check_rows(got, want, [targets[position] for position in positions], view, is_old)

    def windowed(self, token_ids, window, stride):
        """Returns [tokens, vocab] logits, each row from the first window that holds its token."""
        rows = []
        for first in range(0, len(token_ids), stride):
            if len(rows) < len(token_ids):
                rows += self.logits(token_ids[first : first + window])[len(rows) - first :]
        return torch.stack(rows)

    def generated(self, prompt_ids, token_ids):
        """Returns the [tokens, vocab] raw logits from which each generated token was drawn."""
        return self.logits([*prompt_ids, *token_ids])[len(prompt_ids) - 1 : -1]

    def check_generated(self, got, prompt_ids, token_ids, view):
        assert got.start == 0
        ids, rows = [*prompt_ids, *token_ids], slice(len(prompt_ids) - 1, -1)
        self.check_residuals(got, ids, rows, view)
        self._check_hidden(got, want := self.logits(ids, view.get("lens"))[rows])
        check_rows(got, want, list(token_ids), view)

    def check_residuals(self, got, token_ids, positions, view):
        """Each state must be within the tolerance of its own largest value."""
        blocks = self.model.config.get_text_config().num_hidden_layers
        assert got.lens == (range(blocks + 1)[view["lens"]] if "lens" in view else None)
        if "layers" not in view:
            assert got.layers is None
            return
        every = self.layers(token_ids)
        assert got.layers == [range(every.shape[1])[layer] for layer in view["layers"]]
        want = every[positions][:, got.layers]
        assert got.residuals.shape == want.shape
        assert ((got.residuals - want).abs() <= TOLERANCE * want.abs().amax(2, keepdim=True)).all()

    def _check_hidden(self, got, want):
        """Checks hidden states through the LM head, which must have no scale or soft cap."""
        if got.hidden is not None and len(want):
            rebuilt = self.model.get_output_embeddings()(got.hidden)
            assert (rebuilt - want).abs().max() <= TOLERANCE * want.abs().max()

    def check(self, output, ask):
        """Checks a whole `RequestOutput` against the request's logits options."""
        if "prompt" in ask:
            self.check_prompt(output.prompt_logits, output.prompt_token_ids, ask["prompt"])
        else:
            assert output.prompt_logits is None
        for choice in output.outputs:
            if "output" in ask:
                prompt_ids = output.prompt_token_ids
                self.check_generated(choice.logits, prompt_ids, choice.token_ids, ask["output"])
            else:
                assert choice.logits is None
            assert (choice.processed_logits is not None) == ("processed" in ask)


def prompt_positions(view, length):
    if "spans" in view:
        return [position for first, stop in view["spans"] for position in range(first, stop)]
    return list(range(length))[view.get("start", 0) :]


def check_rows(got, want, targets, view, is_old=False):
    """Checks every array of `got` against the dense logits `want`."""
    assert (len(got), got.vocab_size) == tuple(want.shape)
    assert got.target_ids.tolist() == targets
    assert got.temperature == view.get("temperature", 1)
    for option, array in ARRAY_OF.items():
        assert (getattr(got, array) is not None) == (option in view)
    options = view.keys() & {*ARRAY_OF, "lens"}
    only_states = bool(options) and options <= {"hidden", "layers"}
    assert (got.logsumexp is None) == only_states
    if only_states or not targets:
        return
    slack = TOLERANCE * want[want.isfinite()].abs().max().item()

    def close(actual, expected, atol=slack):
        torch.testing.assert_close(actual, expected, rtol=0, atol=atol, equal_nan=True)

    if "dense" in view:
        close(got.dense, want)
    if "top_k" in view:
        assert got.top_ids.dtype == torch.int32
        close(got.top_logits, want.topk(view["top_k"]).values)
        close(got.top_logits, want.gather(1, got.top_ids.long()))
        assert got.top_ids.sort().values.diff().all()
    if "gather" in view:
        ids = torch.as_tensor(view["gather"]).long().expand(len(want), -1)
        close(got.gathered, want.gather(1, ids.clamp(min=0)).where(ids >= 0, -torch.inf))
    if "max_pool" in view:
        close(got.pooled, want.amax(0))
    if "sample" in view:
        assert (got.sample_ids.shape, got.sample_ids.dtype) == (
            (len(got), view["sample"]),
            torch.int32,
        )
        assert want.gather(1, got.sample_ids.long()).isfinite().all()

    ids = torch.tensor(targets)[:, None]
    target = want.gather(1, ids.clamp(min=0)).masked_fill(ids < 0, torch.nan)
    close(got.target_logits, target[:, 0])
    assert (got.target_ranks >= (want >= target + 2 * slack).sum(1)).all()
    assert (got.target_ranks <= (want >= target - 2 * slack).sum(1)).all()
    scaled = want.double() / got.temperature
    close(got.logsumexp, scaled.logsumexp(1).float(), slack / got.temperature)
    if "top_k" in view and not (is_old and got.tail_logprobs is None):
        tail = scaled.log_softmax(1).scatter(1, got.top_ids.long(), -torch.inf).logsumexp(1)
        close(got.tail_logprobs, tail.float(), 2 * slack / got.temperature)
    entropy = torch.special.entr(scaled.softmax(1)).sum(1).float()
    close(got.entropy, entropy, slack / got.temperature + 1e-5)


def assert_same(a, b, atol=0.0):
    """Asserts that two results are equal, within `atol` in their floating-point arrays."""
    assert (a.start, a.vocab_size, a.temperature) == (b.start, b.vocab_size, b.temperature)
    assert torch.equal(a.positions, b.positions)
    assert (a.layers, a.lens) == (b.layers, b.lens)
    torch.testing.assert_close(a.arrays(), b.arrays(), rtol=0, atol=atol, equal_nan=True)
