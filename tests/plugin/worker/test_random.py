"""Prompts, views, sampling options and aborts, mixed at random in one engine."""

import asyncio
import collections
import random

import pytest
from support.engines import FIRST_LAYER, asking, offering
from support.models import VOCAB, tokens
from support.oracle import check_rows, prompt_positions
from support.probes import live_objects
from support.processing import check_processed
from support.streams import async_engine
from vllm.sampling_params import RequestOutputKind as Kind

PREFIXES = [tokens(length) for length in (0, 0, 20, 50)]
SAMPLING = {
    "top_k": [1, 5, 50],
    "top_p": [0.3, 0.9],
    "min_p": [0.05],
    "repetition_penalty": [1.3],
    "frequency_penalty": [0.5],
    "presence_penalty": [-0.5],
    "logit_bias": [{64: 6.0, 256: 4.0}],
    "stop": ["aa", "a"],
    "stop_token_ids": [[64, 65]],
    "logprobs": [0, 3],
    "prompt_logprobs": [1],
    "stream_interval": [3],
}


def some_of(rng, options, share):
    return {name: rng.choice(values) for name, values in options.items() if rng.random() < share}


def random_request(rng, has_layers):
    prompt = rng.choice(PREFIXES) + tokens(rng.randint(1, 40), rng.randrange(1000))
    views = {"dense": [True], "top_k": [1, 8, VOCAB], "gather": [[3], [9, 0, 263]]}
    views |= {"temperature": [0.5, 2], "sample": [4], "max_pool": [True], "hidden": [True]}
    views["temperature"].append(rng.uniform(0.2, 3))
    if has_layers:
        layers = [[1], [-1, 1], [2, FIRST_LAYER], [*range(FIRST_LAYER, 3)]]
        views |= {"layers": layers, "lens": [FIRST_LAYER, 1, -1]}
    parts = [part for part in ("prompt", "output", "processed") if rng.random() < 0.6]
    ask = {part: some_of(rng, views, 0.4) for part in parts}
    if "prompt" in ask and rng.random() < 0.5:
        ask["prompt"]["start"] = rng.randrange(-len(prompt), len(prompt))
    elif "prompt" in ask and rng.random() < 0.6:
        pairs = min(rng.randint(1, 4), (len(prompt) + 1) // 2)
        bounds = sorted(rng.sample(range(len(prompt) + 1), 2 * pairs))
        ask["prompt"]["spans"] = [bounds[i : i + 2] for i in range(0, len(bounds), 2)]
    if "prompt" in ask and rng.random() < 0.3:
        rows, width = prompt_positions(ask["prompt"], len(prompt)), rng.randint(1, 4)
        ask["prompt"]["gather"] = [rng.choices(range(-1, VOCAB), k=width) for _ in rows]
    if "processed" in ask:  # Processed rows are checked against the dense output rows.
        for option in ("hidden", "layers", "lens"):
            ask["processed"].pop(option, None)
        ask["output"] = ask.get("output", {}) | {"dense": True}
        ask["output"].pop("lens", None)
    temperature = rng.choice([0, 0.5, 1, 1.5])
    params = asking(
        ask or None,
        temperature=temperature,
        n=rng.choice([1, 1, 2, 3]) if temperature else 1,
        seed=rng.randrange(1000),
        max_tokens=rng.randint(1, 20),
        ignore_eos=False,
        output_kind=rng.choice(list(Kind)),
        **some_of(rng, SAMPLING, 0.2),
    )
    return prompt, params, ask


def joined(outputs, params):
    """Merges a stream's outputs into one, in the way that vLLM does for a slow reader."""
    whole, *rest = outputs
    for output in rest:
        whole.add(output, aggregate=params.output_kind == Kind.DELTA)
    return whole


async def run_and_check(streams, oracle, seed, seen):
    rng = random.Random(seed)
    prompt, params, ask = random_request(rng, bool(streams.llm.vllm_config.additional_config))
    queue = await streams.llm.add_request(str(seed), {"prompt_token_ids": prompt}, params)
    if rng.random() < 0.15:
        await asyncio.sleep(rng.expovariate(3))
        await streams.llm.abort(str(seed))
    outputs = [await queue.get()]
    while not outputs[-1].finished:
        await asyncio.sleep(rng.choice([0, 0, 0.05]))
        outputs.append(await queue.get())
    whole = joined(outputs, params)
    reasons = {choice.finish_reason for choice in whole.outputs}
    seen.update([*reasons, *["cached"] * bool(whole.num_cached_tokens and "prompt" in ask)])
    assert len(whole.outputs) == params.n
    assert reasons <= {"stop", "length", "abort"}

    if (
        "prompt" in ask
        and "abort" in reasons
        and not any(c.token_ids for c in whole.outputs if not c.index)
    ):
        rows, whole.prompt_logits = whole.prompt_logits, None  # The prefill may be incomplete.
        view = dict(ask["prompt"])
        held = prompt_positions(view, len(prompt))[: len(rows)]
        if isinstance(view.get("gather", [0])[0], list):
            view["gather"] = view["gather"][: len(rows)]
        assert rows.positions.tolist() == held
        targets = [[*prompt[1:], -100][position] for position in held]
        check_rows(rows, oracle.logits(prompt, view.get("lens"))[held], targets, view)
        oracle.check_residuals(rows, prompt, held, view)
        ask = {part: view for part, view in ask.items() if part != "prompt"}
    oracle.check(whole, ask)
    if "processed" in ask:
        check_processed(whole, params)


@pytest.mark.parametrize(
    ("count", "options"),
    [
        (200, offering()),
        pytest.param(5000, offering(), marks=pytest.mark.wide),
        pytest.param(
            200,
            {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}},
            marks=pytest.mark.wide,
        ),
    ],
    ids=["200", "5000", "speculating"],
)
def test_every_row_is_right_and_nothing_is_left(models, oracle, count, options):
    seen, seeds, before = collections.Counter(), iter(range(count)), live_objects()

    async def client(streams):
        for seed in seeds:
            try:
                await run_and_check(streams, oracle, seed, seen)
            except Exception as error:
                error.add_note(f"seed {seed}")
                raise

    async def clients(streams):
        await asyncio.gather(*(client(streams) for _ in range(12)))

    small_cache = {"num_gpu_blocks_override": 24, "scheduler_reserve_full_isl": False}
    with async_engine(
        models["llama"], max_num_batched_tokens=48, **small_cache, **options
    ) as streams:
        streams.probe("preemptions")
        streams.run(clients(streams))
        assert streams.probe("preemptions") > 0
        assert all(seen[event] for event in ("stop", "length", "abort", "cached")), seen
        # vLLM keeps its last step's objects alive until the next step.
        streams.collect(tokens(3), asking(None))
        assert streams.probe("live_objects") == live_objects() == before == []
