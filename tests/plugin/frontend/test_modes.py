"""Modes that give no right rows are refused, and whatever bypasses the plugin is announced."""

import copy
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import vllm
from support.engines import VLLM, asking, engine, generate
from support.models import tokens

from vllm_logits.plugin.frontend.admit import SpecMaker


def test_fast_prefill_refuses_prompt_rows_alone(models, oracle):
    with engine(models["llama"], kv_sharing_fast_prefill=True) as llm:
        with pytest.raises(
            ValueError, match="prompt is not available with kv_sharing_fast_prefill"
        ):
            generate(llm, [tokens(20)], asking({"prompt": {}}))
        [output] = generate(llm, [tokens(20)], asking({"output": {"dense": True}}))
    oracle.check(output, {"output": {"dense": True}})


def test_a_watermark_or_a_trace_refuses_processed_rows_alone(models, oracle):
    ask = {"output": {"dense": True}}
    with engine(models["llama"], enable_trace_replay=True) as llm:
        with pytest.raises(ValueError, match="processed is not available with trace_decode"):
            generate(llm, [tokens(5)], asking({"processed": {}}, trace_decode_token_ids=[9, 8]))
        [traced] = generate(llm, [tokens(5)], asking(ask, trace_decode_token_ids=[9, 8]))
    with engine(models["llama"], watermark_config={"key": 1}) as llm:
        with pytest.raises(ValueError, match="processed is not available with a watermark"):
            generate(llm, [tokens(5)], asking({"processed": {}}, temperature=1))
        [marked] = generate(llm, [tokens(5)], asking(ask, temperature=1))
    assert traced.outputs[0].token_ids == [9, 8]
    for output in (traced, marked):
        oracle.check(output, ask)


def test_a_kv_connector_turns_off_cache_reads_for_prompt_rows(models, oracle, tmp_path):
    connector = {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}
    connector["kv_connector_extra_config"] = {"shared_storage_path": str(tmp_path)}
    ask = {"prompt": {"dense": True, "start": 33}}
    with engine(models["llama"], kv_transfer_config=connector, max_num_batched_tokens=64) as llm:
        outputs = [generate(llm, [tokens(40)], asking(each))[0] for each in (None, None, ask)]
    assert [output.num_cached_tokens for output in outputs] == [0, 32, 0]
    oracle.check(outputs[2], ask)


def deepseek_v41():
    """vLLM's own configuration, with the key by which its own model decides what to skip."""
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
    """On a real engine's configuration, with one value changed."""

    def changed(owner, names):
        name, *rest = names
        old = getattr(owner, name)  # which vLLM must really have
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


def test_the_rust_front_end_is_announced_as_vllm_loads_its_plugins():
    env, warning = {"VLLM_USE_RUST_FRONTEND": "1"}, "The Rust front end bypasses vllm-logits"
    code = "from vllm.plugins import load_general_plugins; load_general_plugins()"
    done = subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | env,
        capture_output=True,
        text=True,
        check=True,
    )
    assert (done.stdout + done.stderr).count(warning) == 1
