"""The real TransformerLens gives the same through us as through its own `boot_transformers`."""

import pytest
import torch
from support.docs import code_blocks
from support.engines import engine, in_own_process, offering
from support.models import SMOLLM, tokens
from support.servers import FORK, serve
from transformer_lens.model_bridge import TransformerBridge

from vllm_logits import Client
from vllm_logits.integrations.transformer_lens import boot

TEXT = "The capital of France is Paris."


def assert_close(ours, theirs):
    assert ours.shape == theirs.shape
    assert (ours - theirs).abs().max() <= 1e-4 * theirs.abs().max()


def oracle_of(model):
    return TransformerBridge.boot_transformers(model, device="cpu", dtype=torch.float32)


def check(bridge, oracle):
    """Returns our cache, after comparing everything in it."""
    for given in (TEXT, torch.tensor([tokens(20), tokens(20, 1)])):
        (logits, loss), cache = bridge.run_with_cache(given, return_type="both")
        (their_logits, their_loss), theirs = oracle.run_with_cache(given, return_type="both")
        assert_close(logits, their_logits)
        assert_close(loss, their_loss)
        for name, states in cache.items():
            assert_close(states, theirs[name])
    return cache


@pytest.fixture(scope="module")
def pair(models):
    with engine(models["deep_llama"], **offering([0, 3, 12])) as llm:
        yield boot(llm), oracle_of(models["deep_llama"])


def test_the_cache_has_the_offered_layers(pair):
    names = ["embed.hook_out"]
    names += [f"blocks.{k}.hook_{end}" for k in (0, 3) for end in ("in", "resid_pre")]
    names += [f"blocks.{k}.hook_{end}" for k in (2, 11) for end in ("out", "resid_post")]
    assert set(names) <= set(check(*pair).keys()) <= {*names, "hook_embed"}


def test_filters_padding_and_hooks_that_only_read(pair):
    ids, seen = torch.tensor([tokens(8), tokens(8, 1)]), []
    mask = torch.tensor([[0, 0, 1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 1, 0, 0, 0]])
    options = {"names_filter": "blocks.2.hook_resid_post", "attention_mask": mask}
    (loss, cache), (their_loss, theirs) = (
        each.run_with_cache(ids, return_type="loss", **options) for each in pair
    )
    assert_close(loss, their_loss)
    assert_close(cache["resid_post", 2][mask == 1], theirs["resid_post", 2][mask == 1])
    assert_close(*(each(TEXT, prepend_bos=False) for each in pair))
    for each in pair:
        with each.hooks([("blocks.3.hook_in", lambda states, hook: seen.append(states))]):
            assert each(ids, return_type=None) is None
    assert_close(*seen)


@pytest.mark.filterwarnings("ignore:RemoteBridge fwd_hooks")
def test_other_hook_points_and_interventions_are_refused_by_name(pair):
    bridge, name = pair[0], "blocks.2.hook_out"
    for other in ("blocks.0.attn.hook_pattern", "blocks.5.hook_resid_post"):
        with pytest.raises(NotImplementedError, match=f"no hook point '{other}'.*setting layers"):
            bridge.run_with_cache(TEXT, names_filter=[name, other])
        with pytest.raises(NotImplementedError, match=f"no hook point '{other}'"):
            bridge.add_hook(other, lambda states, hook: None)
    with pytest.raises(NotImplementedError, match="no hook point that names_filter accepts"):
        bridge.run_with_cache(TEXT, names_filter=lambda name: "attn" in name)
    with pytest.raises(NotImplementedError, match=f"cannot intervene at .*{name}"):
        bridge(TEXT, intervene={name: {"op": "suppress"}})
    for change in (lambda states, hook: states * 2, lambda states, hook: [states.zero_(), None][1]):
        with pytest.raises(NotImplementedError, match=f"A hook changed {name}"):
            bridge.run_with_hooks(TEXT, fwd_hooks=[(name, change)])
    with pytest.raises(NotImplementedError, match="does not take position_ids"):
        bridge(TEXT, position_ids=torch.arange(3))


@pytest.mark.parametrize(
    "family", ["mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "gemma2", "granite", "phi"]
)
def test_other_families(models, family):
    """Granite scales its embeddings, so it must not offer `embed.hook_out`."""
    options = {"model_impl": "transformers"} if family in ("gemma2", "mixtral") else {}
    with engine(models[family], **options, **offering()) as llm:
        cache = check(boot(llm), oracle_of(models[family]))
    assert {"blocks.0.hook_in", "blocks.1.hook_out"} <= set(cache.keys())
    assert ("embed.hook_out" in cache.keys()) == (family not in ("granite", "phi"))  # noqa: SIM118


def test_a_server(models):
    with serve(models["deep_llama"], FORK, **offering()) as server, Client(server.url) as client:
        assert len(check(boot(client), oracle_of(models["deep_llama"]))) > 2 * 12


def test_an_engine_without_layers_names_the_setting(models):
    with engine(models["llama"]) as llm, pytest.raises(ValueError, match="the setting layers"):
        boot(llm)


@pytest.mark.engine
@pytest.mark.usefixtures("preloaded")
@in_own_process
def test_the_docs_on_a_real_model(monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    blocks, names = code_blocks("docs/layers.md", "python"), {}
    exec(blocks[0] + blocks[-1], names)
    check(names["model"], oracle_of(SMOLLM))
