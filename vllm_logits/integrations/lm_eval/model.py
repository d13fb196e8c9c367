"""The harness's `vllm-logits` model. It cuts contexts and windows as the `hf` model does."""

import contextlib
import functools
import itertools
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from lm_eval import utils
from lm_eval.api.model import TemplateLM
from tqdm.auto import tqdm

from vllm_logits.checks import check_count
from vllm_logits.client.address import without_login
from vllm_logits.integrations.lm_eval import engine, server
from vllm_logits.integrations.lm_eval.generation import TaskSampling
from vllm_logits.integrations.lm_eval.tokenizing import RequestEncoder
from vllm_logits.scoring.arguments import read_prompts
from vllm_logits.scoring.backend import Backend, Generation, Refusal
from vllm_logits.scoring.scorer import score_all
from vllm_logits.tokens import Input, Options, Tokens

NAME = "vllm-logits"
logger = logging.getLogger(__name__)

# A pair has its key in the harness's cache, if any, and the ids of its context and continuation.
Pair = tuple[tuple[str, str] | None, list[int], list[int]]

# Requests run in groups of this many. After each group, its results are cached.
_AT_ONCE = 2048
# The harness passes these arguments, with these defaults, to every model. vLLM has no use for them.
_UNUSED = {"batch_size": (1, "1", "auto"), "max_batch_size": (), "device": ("cuda:0", "cuda")}
_FOR_TOKENIZER = ("tokenizer", "tokenizer_revision", "trust_remote_code")
_SECRETS = {"api_key": "VLLM_API_KEY", "hf_token": "HF_TOKEN"}


class VllmLogitsLM(TemplateLM):
    """docs/evaluation.md describes each argument. `options` go to `vllm.LLM`."""

    def __init__(
        self,
        pretrained: str,
        base_url: str | None = None,
        *,
        max_length: int | None = None,
        max_gen_toks: int = 256,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        chat_template_args: dict[str, Any] | None = None,
        enable_thinking: bool | None = None,
        think_end_token: str | int | None = None,
        allow_dropped: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        _check_options(options, base_url)
        if max_length is not None:
            check_count("max_length", max_length)
        if enable_thinking and think_end_token is None:
            raise ValueError("enable_thinking needs think_end_token, such as </think>.")
        self.backend: Backend
        # A tokenizer that the user has chosen must have the server's chat template. That is checked
        # at the first chat, since tasks without chats do not need it.
        self._check_template: Callable[[], None] | None = None
        if base_url is None:
            for_texts = self.tokenizer = _load_tokenizer([pretrained], options, add_bos_token)
            self.backend = started = engine.start(pretrained, self.tokenizer, max_length, options)
            if not add_bos_token:  # `score` uses the engine's tokenizer, which cannot force BOS.
                for_texts = started.encoder.texts.tokenizer
        else:
            served, base_model = server.connect(base_url, pretrained)
            # A served name, or an adapter's name, may not be that of any files.
            for_texts = _load_tokenizer([pretrained, base_model], options, add_bos_token)
            advice = "Give the server's tokenizer as the model argument tokenizer."
            served.check_tokenizer(for_texts, f"that of {for_texts.name_or_path}", advice)
            if "tokenizer" in options and getattr(for_texts, "chat_template", None):
                self._check_template = functools.partial(server.check_template, served, for_texts)
            self.backend, self.tokenizer = served, for_texts
        room = self.backend.max_model_len - 1
        self.max_length, self.max_gen_toks = min(max_length or room, room), max_gen_toks
        if max_length is not None and self.max_length < max_length:
            logger.warning(
                "max_length is lowered to %d, as vLLM keeps one token of its max_model_len free.",
                self.max_length,
            )
        self._template_args = dict(chat_template_args or {})
        if enable_thinking is not None:
            self._template_args["enable_thinking"] = enable_thinking
        if think_end_token is not None and str(think_end_token).isdecimal():
            think_end_token = self.tokenizer.decode(int(think_end_token))
        self._think_end_token = None if think_end_token is None else str(think_end_token)
        rules = Options(
            special_tokens=add_bos_token is not False,
            add_special_tokens=add_bos_token is True,
            template_kwargs=self._template_args,
            allow_dropped=allow_dropped,
        )
        self._tokens = RequestEncoder(for_texts, self._encode_chats, rules, prefix_token_id)

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        return self._tokens.prefix_id

    @property
    def tokenizer_name(self) -> str:
        return self.tokenizer.name_or_path.replace("/", "__")

    def tok_encode(self, string: str, **_: Any) -> list[int]:
        return self._tokens.prompts([string])[0]

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        return self._tokens.render(chat_history)

    def loglikelihood(
        self, requests: list[Any], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        if self._template_args.get("enable_thinking"):
            raise ValueError("Likelihoods leave no room to think. Leave out enable_thinking.")
        texts = [request.args for request in requests]
        pairs = zip(texts, self._tokens.pairs(texts), strict=True)
        return self._loglikelihood_tokens([(key, *ids) for key, ids in pairs], disable_tqdm)

    def _loglikelihood_tokens(
        self, requests: list[Pair], disable_tqdm: bool = False, **_: Any
    ) -> list[tuple[float, bool]]:
        contexts = [self._fitted_context(*request) for request in requests]
        self._report_cut([len(request[1]) for request in requests], contexts)
        results: dict[int, tuple[float, bool]] = {}
        # Sorting puts contexts with a common prefix together, while the prefix cache still has it.
        order = sorted(range(len(requests)), key=contexts.__getitem__)
        for part in _in_parts(order, "Running loglikelihood requests", disable_tqdm):
            own = [contexts[i] for i in part], [requests[i][2] for i in part]
            scored = score_all(self.backend, read_prompts(*own, None, {"top_k": 1}))
            for index, rows in zip(part, scored, strict=True):
                results[index] = _summed(rows)
                if (key := requests[index][0]) is not None:
                    self.cache_hook.add_partial("loglikelihood", key, results[index])
        return [results[index] for index in range(len(requests))]

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        texts = [request.args[0] for request in requests]
        windows = [list(self._windows(text)) for text in texts]
        scores = iter(self._loglikelihood_tokens([*itertools.chain(*windows)], disable_tqdm))
        totals = [math.fsum(next(scores)[0] for _ in own) for own in windows]
        for text, total in zip(texts, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", (text,), total)
        return totals

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        by_options, answers = defaultdict(list), {}
        for index, request in enumerate(requests):
            by_options[repr(request.args[1])].append(index)
        # All options are read first, so that a refusal does not come after hours of work.
        groups = [(self._generation(requests[x[0]].args[1]), x) for x in by_options.values()]
        for generation, indexes in groups:
            room = self.max_length - generation.max_tokens
            encoded = self._tokens.prompts([requests[i].args[0] for i in indexes])
            whole = dict(zip(indexes, encoded, strict=True))
            prompts = {index: ids[-room:] for index, ids in whole.items()}
            self._report_cut(list(map(len, whole.values())), list(prompts.values()))
            for part in _in_parts(indexes, "Running generate_until requests", disable_tqdm):
                generated = self._generate([prompts[i] for i in part], generation.options)
                for index, ids in zip(part, generated, strict=True):
                    answer = answers[index] = generation.answer(ids)
                    self.cache_hook.add_partial("generate_until", requests[index].args, answer)
        return [answers[index] for index in range(len(requests))]

    def _encode_chats(self, chats: list[Input]) -> list[Tokens]:
        if chats and self._check_template is not None:
            self._check_template()
            self._check_template = None
        return self.backend.tokenize(chats)

    def _generate(self, prompts: list[list[int]], sampling: dict[str, Any]) -> list[list[int]]:
        generated, requests = [], (Generation(ids, sampling) for ids in prompts)
        with contextlib.closing(self.backend.generate(requests)) as answers:
            for answer in answers:
                if isinstance(answer, Refusal):
                    raise answer
                generated.append(ids := list(answer.token_ids))
                if answer.finish_reason == "length" and len(ids) < sampling["max_tokens"]:
                    raise ValueError(
                        f"The server cut an answer at {len(ids):,} tokens. Raise max_new_tokens in "
                        "its generation config, or lower max_gen_toks."
                    )
        return generated

    def _fitted_context(self, key: Any, context: list[int], continuation: list[int]) -> list[int]:
        """Returns as much of the context's end as fits.

        The last token is only a target, so a pair may have one token more than `max_length`.
        """
        which = "" if key is None else f" ({key[1][:60]!r})"
        if not context or not continuation:
            raise ValueError(f"A context or its continuation{which} has no tokens. Mend the task.")
        if len(continuation) > self.max_length:
            raise ValueError(
                f"A continuation{which} has {len(continuation):,} tokens, and max_length is "
                f"{self.max_length:,}. Raise it, and the engine's max_model_len."
            )
        return context[-(self.max_length + 1 - len(continuation)) :]

    def _report_cut(self, lengths: list[int], kept: list[list[int]]) -> None:
        if cut := sum(len(ids) < length for ids, length in zip(kept, lengths, strict=True)):
            message = "%d of %d contexts lose their beginning, as max_length is %d."
            logger.warning(message, cut, len(kept), self.max_length)

    def _windows(self, text: str) -> Iterator[Pair]:
        ids = self._tokens.document(text)
        windows = utils.get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, 1)
        for context, continuation in map(utils.make_disjoint_window, windows):
            yield None, context, continuation

    def _generation(self, given: dict[str, Any]) -> TaskSampling:
        generation = TaskSampling(given, self.tokenizer, self.max_gen_toks, self._think_end_token)
        if generation.max_tokens >= self.max_length:
            raise ValueError(
                f"A task generates up to {generation.max_tokens:,} tokens, which leaves no room in "
                f"a max_length of {self.max_length:,}. Raise that, or lower max_gen_toks."
            )
        return generation


def _check_options(options: dict[str, Any], base_url: str | None) -> None:
    """Removes the options that the harness adds, and refuses those that cannot be honoured."""
    for name, usual in _UNUSED.items():
        if (value := options.pop(name, None)) not in (None, *usual):
            logger.warning(
                "%s=%s has no effect: vLLM chooses its devices and batches.", name, value
            )
    for name in _SECRETS.keys() & options.keys():
        raise ValueError(f"The harness would write {name} into its results. Set {_SECRETS[name]}.")
    if base_url is not None and without_login(base_url) != base_url:
        raise ValueError(
            "The harness would write base_url's password into its results. Give that URL to "
            "`vllm-logits eval --server` instead."
        )
    if base_url is not None and (unused := sorted(options.keys() - set(_FOR_TOKENIZER))):
        raise ValueError(
            f"A server takes no {', '.join(unused)}. Give that to vllm serve. Here you can give "
            f"{', '.join(_FOR_TOKENIZER)}."
        )


def _load_tokenizer(
    models: Sequence[str], options: dict[str, Any], add_bos_token: bool | None
) -> Any:
    """Loads the tokenizer that the options name, or else that of the first model that has one."""
    from transformers import AutoTokenizer

    causes = []
    for name in [options["tokenizer"]] if options.get("tokenizer") else models:
        try:
            return AutoTokenizer.from_pretrained(
                name,
                revision=options.get("tokenizer_revision") or options.get("revision"),
                trust_remote_code=options.get("trust_remote_code", False),
                **({"add_bos_token": True} if add_bos_token else {}),
            )
        except (OSError, ValueError) as error:
            causes.append(error)
    raise ValueError(
        f"No tokenizer could be loaded. Name one in the model argument tokenizer. {causes[0]}"
    ) from causes[0]


def _in_parts(indexes: list[int], title: str, hidden: bool) -> Iterator[list[int]]:
    with tqdm(total=len(indexes), desc=title, disable=hidden) as bar:
        for first in range(0, len(indexes), _AT_ONCE):
            yield (part := indexes[first : first + _AT_ONCE])
            bar.update(len(part))


def _summed(rows: Any) -> tuple[float, bool]:
    """Returns the log-likelihood, and whether greedy decoding gives these tokens."""
    if math.isnan(total := float(rows.target_logprobs.double().sum())):
        raise RuntimeError("The model's logits are NaN. If it runs in float16, use bfloat16.")
    return total, bool((rows.top_ids[:, 0] == rows.target_ids).all())
