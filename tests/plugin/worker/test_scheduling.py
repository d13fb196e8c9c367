"""Preemption, which computes rows twice, and speculation, which computes rows that it rejects."""

import pytest
from support.engines import HAS_NGRAM, asking, engine, generate
from support.models import tokens
from support.processing import check_processed
from vllm.sampling_params import StructuredOutputsParams

VIEW = {"dense": True, "max_pool": True}
ASK = {"prompt": VIEW, "output": VIEW | {"hidden": True}, "processed": VIEW}
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
A, B, C, D = 64, 65, 66, 67


def check_all(outputs, params, oracle, pattern=None):
    for output, own in zip(outputs, params, strict=True):
        oracle.check(output, ASK)
        check_processed(output, own, pattern)


@pytest.mark.parametrize("async_scheduling", [True, False])
@pytest.mark.parametrize("prefix_caching", [True, pytest.param(False, marks=pytest.mark.wide)])
def test_preempted_requests_lose_and_double_no_row(
    models, oracle, async_scheduling, prefix_caching
):
    options = {"async_scheduling": async_scheduling, "enable_prefix_caching": prefix_caching}
    options |= {"num_gpu_blocks_override": 10, "scheduler_reserve_full_isl": False}
    prompts = [tokens(length) for length in (10, 12, 14, 90, 45, 70)]
    params = [asking(ASK, max_tokens=40, temperature=0.8, frequency_penalty=0.3) for _ in prompts]
    with engine(models["llama"], max_model_len=140, **options) as llm:
        llm.collective_rpc("preemptions")
        outputs = generate(llm, prompts, params)
        assert llm.collective_rpc("preemptions")[0] >= 3
    check_all(outputs, params, oracle)


@pytest.fixture(scope="module", params=["ngram"] * HAS_NGRAM + ["draft model"])
def speculating(request, models):
    """The model drafts for itself, so that drafts are accepted."""
    draft = {"method": "draft_model", "model": models["llama"], "num_speculative_tokens": 3}
    config = NGRAM if request.param == "ngram" else draft
    options = {"max_num_batched_tokens": 32, "max_num_seqs": 4}
    with engine(models["llama"], speculative_config=config, **options) as llm:
        llm.is_ngram = request.param == "ngram"
        yield llm


@pytest.mark.parametrize("rows_at_once", [None, 4], ids=["one verification", "several"])
def test_accepted_and_rejected_drafts(speculating, oracle, rows_at_once):
    few = {"allowed_token_ids": [A, B]} if speculating.is_ngram else {}
    sampling = [
        {"temperature": 0},
        {"temperature": 0.7, "top_p": 0.9, "seed": 1},
        {"temperature": 0.5, "frequency_penalty": 0.1, "repetition_penalty": 1.1, "seed": 2},
    ]
    params = [asking(ASK, max_tokens=11, **few, **options) for options in sampling]
    prompts = [[A, B, B, A, A] * 8, [A, A, B] * 3, [B, A] * 4]
    speculating.collective_rpc("accepted_drafts", args=(rows_at_once,))
    outputs = generate(speculating, prompts, params)
    [(accepted, verifications)] = speculating.collective_rpc("accepted_drafts")
    assert 0 < accepted < 27
    assert (verifications > 1) == bool(rows_at_once)
    check_all(outputs, params, oracle)
    for own in params:
        own.extra_args = None
    unasked = generate(speculating, prompts, params)
    assert [o.outputs[0].token_ids for o in unasked] == [o.outputs[0].token_ids for o in outputs]


@pytest.mark.parametrize("end", [{"stop": "cdabc"}, {"max_tokens": 7}], ids=["stop", "length"])
def test_an_end_inside_an_accepted_run(models, oracle, end):
    """The grammar makes the text repeat, so that drafts are accepted.

    The accepted runs end after tokens 5 and 9, and the request ends after token 7.
    """
    pattern = "(abcd){9}"
    options = {"max_tokens": 30, "structured_outputs": StructuredOutputsParams(regex=pattern)}
    params = asking(ASK, ignore_eos=False, **options | end)
    with engine(models["llama"], speculative_config=NGRAM, max_num_seqs=4) as llm:
        if not HAS_NGRAM:
            with pytest.raises(ValueError, match="V1 model runner"):
                generate(llm, [[A, B, C, D] * 5], params)
            return
        llm.collective_rpc("accepted_drafts")
        outputs = generate(llm, [[A, B, C, D] * 5], params)
        [(accepted, _)] = llm.collective_rpc("accepted_drafts")
    assert outputs[0].outputs[0].token_ids == [A, B, C, D, A, B, C]
    assert accepted >= 5
    check_all(outputs, [params], oracle, pattern)
