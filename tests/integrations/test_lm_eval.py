"""The `vllm-logits` back end of lm-evaluation-harness, beside the harness's own `hf` one."""

import json
import types

import pytest
from support.commands import fails, forked, succeeds
from support.engines import DEFAULTS, flags
from support.models import DISTILGPT2, SMOLLM, tokenizer
from support.servers import FORK, OFFERS_HEAD, serve
from support.tasks import TASKS, check_same, evaluate, read_results, write_tasks

from vllm_logits import ServerError

CHAT = {"apply_chat_template": True, "num_fewshot": 1, "system_instruction": "Be brief."}


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    return write_tasks(tmp_path_factory.mktemp("tasks"))


@pytest.fixture(scope="module")
def connect(server, models):
    from lm_eval.api.registry import get_model

    import vllm_logits.integrations.lm_eval  # noqa: F401

    usual = {"pretrained": models["llama"], "base_url": server.url}
    return lambda **arguments: get_model("vllm-logits")(**usual | arguments)


def requests(*arguments):
    return [types.SimpleNamespace(args=each) for each in arguments]


@pytest.mark.parametrize("options", [{}, CHAT], ids=["plain", "chat"])
def test_through_a_server(server, models, tasks, options, caplog):
    arguments = {"pretrained": models["llama"], "max_length": 64}
    want = evaluate("hf", arguments, tasks, **options)
    arguments["base_url"] = server.url + "/v1/completions"
    check_same(evaluate("vllm-logits", arguments, tasks, **options), want)
    assert "contexts lose their beginning" in caplog.text
    lengths = {len(sample["resps"][0][0]) for sample in want["samples"]["answers"]}
    assert len(lengths) > 2, "some answers must end at a stop string"


def check_command(model, tasks, folder, *more):
    command = ["eval", model, "--tasks", ",".join(TASKS), "--include-path", tasks, *more]
    printed = succeeds(forked(*command, "--log_samples", "--output_path", folder))
    assert "|choices" in printed
    return read_results(folder)


@pytest.mark.wide
def test_the_command_on_an_engine_fills_the_models_whole_length(models, tasks, tmp_path):
    options = {name: x for name, x in DEFAULTS.items() if name != "max_model_len"}
    options |= {"max_num_batched_tokens": 256, "hf_token": "secret"}
    got = check_command(models["llama"], tasks, tmp_path, *flags(options))
    assert (got["max_length"], got["config"]["model_args"]["max_num_seqs"]) == (512, 16)
    assert "secret" not in json.dumps(got)
    check_same(got, evaluate("hf", {"pretrained": models["llama"]}, tasks))


@pytest.mark.wide
@pytest.mark.parametrize(
    ("model", "options", "more"),
    [
        (SMOLLM, {"apply_chat_template": True, "num_fewshot": 1}, ["--apply_chat_template"]),
        (DISTILGPT2, {"num_fewshot": 5}, []),  # which has no position past its last
    ],
)
@pytest.mark.usefixtures("real_models")
def test_the_command_on_real_models(tasks, tmp_path, monkeypatch, model, options, more):
    from lm_eval.models.huggingface import HFLM

    def split_at_the_reply(self, context, continuation):
        """`hf` would score the line break that ends the generation prompt with each choice."""
        before = self.tok_encode(context)
        return before, self.tok_encode(context + continuation)[len(before) :]

    if "apply_chat_template" in options:
        monkeypatch.setattr(HFLM, "_encode_pair", split_at_the_reply)
    more = [*more, "--num_fewshot", options["num_fewshot"], "--dtype", "float32"]
    got = check_command(model, tasks, tmp_path, *more)
    # torch's own softmax in float32 is 5e-6 off for each token, which adds up over a long text.
    arguments = {"pretrained": model, "dtype": "float32", "softmax_dtype": "float64"}
    check_same(got, evaluate("hf", arguments, tasks, **options))


@pytest.mark.wide
def test_an_engine_takes_the_harnesss_seed_and_an_overridden_length(models, tasks, tmp_path):
    def run(seed):
        command = ["eval", models["llama"], "--tasks", "answers", "--include_path", tasks]
        command += ["--hf-overrides", '{"max_position_embeddings": 99}', "--seed", seed]
        command += ["--gen_kwargs", "do_sample=true", "--log_samples", "-o", tmp_path / seed]
        succeeds(forked(*command))
        results = read_results(tmp_path / seed)
        assert results["max_length"] == 98
        return [sample["resps"] for sample in results["samples"]["answers"]]

    assert run("1") != run("2")


@pytest.mark.wide
def test_a_served_name_and_a_servers_own_cap_on_answers(connect, models):
    options = {"served_model_name": "./mine", "override_generation_config": {"max_new_tokens": 2}}
    with serve(models["llama"], FORK, **options, **OFFERS_HEAD) as server:
        backend = connect(pretrained="./mine", base_url=server.url)
        with pytest.raises(ValueError, match="cut an answer at 2 tokens"):
            backend.generate_until(requests(("Hi", {"max_gen_toks": 9})))


@pytest.mark.wide
def test_the_command_on_a_server_keeps_its_key_out_of_the_results(teacher, models, tasks, tmp_path):
    (config := tmp_path / "run.yaml").write_text(json.dumps({"model_args": {"max_length": 64}}))
    flags = ["--server", teacher.url, "--api-key", "key", "--config", config]
    got = check_command(models["gemma2"], tasks, tmp_path, *flags)
    assert got["config"]["model_args"].keys() == {"pretrained", "base_url", "max_length"}
    arguments = {"pretrained": models["gemma2"], "max_length": 64, "attn_implementation": "eager"}
    check_same(got, evaluate("hf", arguments, tasks))


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ([], "Name the tasks"),
        (["--tasks", "choices", "--model", "hf"], "--model is the harness's"),
        (["--tasks", "choices", "--dtype", "half"], "--dtype is no flag of the harness"),
        (["--tasks", "choices", "--model_args", "pretrained=x"], "Give it once"),
        (["--tasks", "choices", "-cc.mode=3"], "long name"),
        (["--tasks", "choices", "--limit", "few"], "--limit"),
    ],
)
def test_the_commands_refusals(connect, server, models, more, cause):
    fails(forked("eval", models["llama"], "--server", server.url, *more), cause)


def test_greedy_continuations_special_prefixes_and_thinking(connect, models):
    from lm_eval.models.huggingface import HFLM

    options = {"think_end_token": "e", "prefix_token_id": 257, "max_length": 99}
    ours, theirs = connect(**options), HFLM(models["llama"], device="cpu", **options)
    prompts = requests(*((text, {"until": [], "max_gen_toks": 40}) for text in "abcdefgh"))
    assert ours.generate_until(prompts) == theirs.generate_until(prompts)
    plain = connect().generate_until(prompts)
    assert plain != ours.generate_until(prompts)
    pairs = [(c, answer[:1]) for c, answer in zip("abcdefgh", plain, strict=True) if answer]
    pairs = requests(*pairs, ("", "Hi"), ("<user>Hi ", "there"))
    got, want = ours.loglikelihood(pairs), theirs.loglikelihood(pairs)
    assert got == [(pytest.approx(value, abs=1e-3), greedy) for value, greedy in want]
    assert {greedy for _, greedy in got} == {True, False}


def test_sampled_repeats_differ(connect):
    options = {"do_sample": True, "top_p": 0.9, "max_gen_toks": 8}
    assert len(set(connect().generate_until(requests(*[("Hi", options)] * 4)))) > 1


def test_what_cannot_be_honoured_is_refused_or_reported(connect, teacher, tmp_path, caplog):
    (other := tokenizer()).add_tokens(["<new>"])
    other.save_pretrained(tmp_path)
    for arguments, cause in (
        ({"pretrained": "other"}, "The server runs"),
        ({"tokenizer": str(tmp_path)}, "tokenizer differs"),
        ({"revision": "v1"}, "takes no revision"),
        ({"hf_token": "x"}, "HF_TOKEN"),
        ({"tokenizer": str(tmp_path / "none")}, "Name one in the model argument"),
        ({"api_key": "key"}, "VLLM_API_KEY"),
        ({"base_url": teacher.url.replace("//", "//user:secret@")}, "password into its results"),
        ({"base_url": teacher.url}, "Set VLLM_API_KEY"),
        ({"enable_thinking": True}, "think_end_token"),
    ):
        with pytest.raises((ValueError, ServerError), match=cause):
            connect(**arguments)
    backend = connect(max_length=256, batch_size=8)
    assert "lowered to 255" in caplog.text
    assert "batch_size=8 has no effect" in caplog.text
    for options, cause in (({"num_beams": 4}, "num_beams"), ({"max_gen_toks": 255}, "no room")):
        with pytest.raises(ValueError, match=cause):
            backend.generate_until(requests(("Hi", options)))
    for continuation, cause in (("", "no tokens"), ("x" * 256, "256 tokens")):
        with pytest.raises(ValueError, match=cause):
            backend.loglikelihood(requests(("Hi", continuation)))


def test_a_chosen_tokenizers_template_must_be_the_servers(connect, tmp_path):
    (other := tokenizer()).chat_template = "Q: {{ messages[0].content }}"
    other.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="renders chats in another way"):
        connect(tokenizer=str(tmp_path)).apply_chat_template([{"role": "user", "content": "Hi"}])
