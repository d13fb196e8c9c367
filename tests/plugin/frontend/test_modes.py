"""Modes that would give wrong rows are refused, and modes that bypass the plugin are logged."""

import copy
import io
import logging
import os
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import vllm
from support.engines import VLLM, asking, engine, generate, in_own_process
from support.models import tokens

from vllm_logits.plugin.errors import logger
from vllm_logits.plugin.frontend.admit import SpecMaker
from vllm_logits.plugin.install import install

OUTPUT = {"output": {"dense": True}}


@pytest.fixture(scope="module")
def fast_and_tracing(models):
    """One engine has two unrelated modes, since each engine takes seconds to start."""
    with engine(models["llama"], kv_sharing_fast_prefill=True, enable_trace_replay=True) as llm:
        yield llm


@pytest.fixture(scope="module")
def marked_and_connected(models, tmp_path_factory):
    """An engine with a watermark and a KV connector."""
    storage = {"shared_storage_path": str(tmp_path_factory.mktemp("kv"))}
    connector = {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}
    connector["kv_connector_extra_config"] = storage
    options = {"watermark_config": {"key": 1}, "kv_transfer_config": connector}
    with engine(models["llama"], max_num_batched_tokens=64, **options) as llm:
        yield llm


def test_fast_prefill_refuses_prompt_rows_alone(fast_and_tracing, oracle):
    with pytest.raises(ValueError, match="prompt is not available with kv_sharing_fast_prefill"):
        generate(fast_and_tracing, [tokens(20)], asking({"prompt": {}}))
    [output] = generate(fast_and_tracing, [tokens(20)], asking(OUTPUT))
    oracle.check(output, OUTPUT)


def test_a_trace_refuses_processed_rows_alone(fast_and_tracing, oracle):
    trace = {"trace_decode_token_ids": [9, 8]}
    with pytest.raises(ValueError, match="processed is not available with trace_decode"):
        generate(fast_and_tracing, [tokens(5)], asking({"processed": {}}, **trace))
    [output] = generate(fast_and_tracing, [tokens(5)], asking(OUTPUT, **trace))
    assert output.outputs[0].token_ids == [9, 8]
    oracle.check(output, OUTPUT)


def test_a_watermark_refuses_processed_rows_alone(marked_and_connected, oracle):
    with pytest.raises(ValueError, match="processed is not available with a watermark"):
        generate(marked_and_connected, [tokens(5)], asking({"processed": {}}, temperature=1))
    [output] = generate(marked_and_connected, [tokens(5)], asking(OUTPUT, temperature=1))
    oracle.check(output, OUTPUT)


def test_a_kv_connector_turns_off_cache_reads_for_prompt_rows(marked_and_connected, oracle):
    llm, ask = marked_and_connected, {"prompt": {"dense": True, "start": 33}}
    outputs = [generate(llm, [tokens(40)], asking(each))[0] for each in (None, None, ask)]
    assert [output.num_cached_tokens for output in outputs] == [0, 32, 0]
    oracle.check(outputs[2], ask)


def deepseek_v41():
    """Returns vLLM's configuration class, with the key that makes this model skip layers."""
    from vllm.transformers_utils.config import get_hf_text_config
    from vllm.transformers_utils.configs.deepseek_v41 import DeepseekV41Config

    source = (Path(vllm.__file__).parent / "models/deepseek_v41/nvidia/model.py").read_text()
    [key] = re.findall(r"cut = max\(config\.(\w+)\)", source)
    return get_hf_text_config(DeepseekV41Config({key: [1], "num_attention_heads": 4}))


@pytest.mark.parametrize(
    ("path", "value", "part", "cause"),
    [
        *[("use_v2_model_runner", False, "output", "V1 model runner")] * (VLLM < (0, 34)),
        ("model_config.is_diffusion", True, "output", "diffusion model"),
        ("model_config.is_encoder_decoder", True, "prompt", "encoder-decoder"),
        *[("model_config.hf_text_config", deepseek_v41, "prompt", "bounded replay")]
        * (VLLM > (0, 31)),
        ("speculative_config", SimpleNamespace(rejection_sample_method="fly"), "processed", "fly"),
    ],
)
def test_modes_that_no_tiny_model_has(llm, path, value, part, cause):
    """Each case changes one value in a real engine's configuration."""

    def changed(owner, names):
        name, *rest = names
        old = getattr(owner, name)  # This fails if vLLM has no such attribute.
        new = changed(old, rest) if rest else value() if callable(value) else value
        twin = copy.copy(owner)
        twin.__class__ = type("Changed", (type(owner),), {name: property(lambda self: new)})
        return twin

    config = changed(llm.llm_engine.vllm_config, path.split("."))
    with pytest.raises(ValueError, match=f"is not available .*{cause}"):
        SpecMaker(config).make(asking({part: {}}), 5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_request_byte": 1}, "Did you mean max_request_bytes"),
        ({"max_request_bytes": "2GiB"}, "max_request_bytes must be an integer"),
        ({"allowed_views": ["topk"]}, "Did you mean top_k"),
    ],
)
def test_a_wrong_setting_stops_the_engine_from_starting(models, settings, message):
    with pytest.raises(ValueError, match=message):
        engine(models["llama"], additional_config={"logits": settings}).__enter__()


def test_allowed_views_hold_offline_and_cannot_be_sidestepped(models):
    with engine(models["llama"], additional_config={"logits": {"allowed_views": ["top_k"]}}) as llm:
        for ask in ({"prompt": {"dense": True}}, {"in_prompt_logprobs": True}):
            with pytest.raises(ValueError, match="dense is not allowed on this engine"):
                generate(llm, [tokens(3)], asking(ask, prompt_logprobs=0))
        with pytest.raises(ValueError, match="this engine allows 256"):
            generate(llm, [tokens(3)], asking({"prompt": {"top_k": 264}}))
        assert (
            len(generate(llm, [tokens(3)], asking({"prompt": {"top_k": 9}}))[0].prompt_logits) == 3
        )


@pytest.mark.slow
@in_own_process
def test_the_rust_front_end_is_announced_as_vllm_loads_its_plugins():
    from vllm import envs, plugins

    os.environ["VLLM_USE_RUST_FRONTEND"] = "1"
    envs.disable_envs_cache()
    plugins.plugins_loaded = False
    install.cache_clear()
    logger.addHandler(logging.StreamHandler(log := io.StringIO()))
    plugins.load_general_plugins()
    assert log.getvalue().count("The Rust front end bypasses vllm-logits") == 1
