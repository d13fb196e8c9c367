"""Each example, and each offline example of the docs, on the real model."""

import contextlib
import io
import os
import re
import runpy

import pytest
import torch
from support.docs import ROOT, code_blocks
from support.engines import in_own_process
from support.models import SMOLLM
from support.oracle import Oracle

pytestmark = [pytest.mark.engine, pytest.mark.usefixtures("real_models")]
FLOAT32 = 'Instruct", dtype="float32")'  # On a GPU, the default would be bfloat16.


class Printed(io.StringIO):
    def fileno(self):
        """Some releases of vLLM need stdout to have a file descriptor as they start."""
        return 1


def run(script, folder):
    """Runs an example in `folder`, and returns what it printed."""
    os.chdir(folder)
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # The engine then ends with the test.
    with contextlib.redirect_stdout(Printed()) as printed:
        runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")
    print(printed.getvalue())
    return printed.getvalue()


def numbers(pattern, text):
    return [float(number) for number in re.findall(pattern, text)]


@in_own_process
def test_calibration(tmp_path):
    printed = run("calibration.py", tmp_path)
    [before] = numbers(r"perplexity (\S+)", printed)
    [after] = numbers(r"perplexity \S+ -> (\S+)", printed)
    assert 1 < after <= before
    assert (tmp_path / "reliability.png").read_bytes().startswith(b"\x89PNG")


@in_own_process
def test_retrieval(tmp_path):
    found = numbers(r"(\d) of 6 answers", run("retrieval.py", tmp_path))
    assert len(found) == 2
    assert found[0] >= 5
    assert found[1] >= 4  # Random ranking would find 0.5 on average.


@in_own_process
def test_distillation(tmp_path):
    losses = numbers(r"step \d+: loss (\S+)", run("distillation.py", tmp_path))
    assert losses[-1] < losses[0] - 2


@in_own_process
def test_constrained_generation(tmp_path):
    printed = run("constrained.py", tmp_path)
    removed = numbers(r"removed (\S+)%", printed)
    assert '{"city": "' in printed
    assert removed[0] > 90  # Without the grammar, the model would answer in prose.
    assert 0 <= min(removed) < 50


@in_own_process
def test_the_scoring_recipes():
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    oracle, names = Oracle(SMOLLM), {}
    exec("".join(code_blocks("docs/scoring.md", "python")).replace('Instruct")', FLOAT32), names)
    tokenizer = names["llm"].get_tokenizer()

    def close(got, want):
        torch.testing.assert_close(torch.as_tensor(got), want, rtol=1e-3, atol=1e-3)

    def likelihood(context, completion):
        ids = tokenizer.encode(completion)
        return oracle.generated(context, ids).log_softmax(1)[range(len(ids)), ids].sum()

    question = tokenizer.encode("The capital of France is")
    close(names["likelihoods"], torch.stack([likelihood(question, c) for c in names["choices"]]))
    assert names["answer"] == " Paris"
    for chat, got in zip(names["chats"], names["yes_no"], strict=True):
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        close(got, torch.stack([likelihood(ids, reply) for reply in ("Yes", "No")]))
    assert names["relevance"][0] > names["relevance"][1]
    ids = tokenizer.apply_chat_template(names["prefilled"], continue_final_message=True)[
        "input_ids"
    ]
    close(names["paris"].target_logprobs.sum(), likelihood(ids, " Paris"))
    assert names["paris"].target_logprobs.sum() > -0.5
    ids = tokenizer.apply_chat_template(names["pair"]["prompt"], add_generation_prompt=True)
    close(names["chosen_logp"], likelihood(ids["input_ids"], "Two and two is four.<|im_end|>"))
    assert names["chosen_logp"] > names["rejected_logp"]
    ids = tokenizer.encode(names["text"])
    assert len(ids) > 96
    loss = torch.nn.functional.cross_entropy(
        oracle.windowed(ids, 64, 32)[:-1], torch.tensor(ids[1:])
    )
    close(names["perplexity"], loss.exp())
    for index, got in enumerate(names["teacher"]):
        want = oracle.generated(names["prompts"][index], names["replies"][index]).log_softmax(1)
        close(got, want.gather(1, names["views"][index]["gather"]))
    assert (names["kept"] == -1).any()
    close(names["ratios"], torch.ones(len(names["kept"])))


@in_own_process
def test_the_recipes_for_layers():
    """The page's last example needs TransformerLens, so tests/other_tools runs that one."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    oracle, names = Oracle(SMOLLM), {}
    code = "".join(code_blocks("docs/layers.md", "python")[:-1])
    exec(code.replace('Instruct",', 'Instruct", dtype="float32",'), names)
    ids = names["llm"].get_tokenizer().encode("The capital of France is")
    oracle.check_prompt(names["rows"], ids, {"layers": [15, -1]})
    oracle.check_prompt(names["late"], ids, {"lens": 28, "top_k": 3, "start": -1})
    oracle.check_prompt(names["middle"], ids, {"lens": 15, "top_k": 3})
    assert names["accuracy"] >= 0.9  # Guessing would give 0.5.


@pytest.mark.parametrize(
    ("page", "shown"),
    [
        ("README.md", "torch.Size([5, 49152])"),
        ("docs/api.md", "tensor([[0.32"),
        ("docs/using-logits.md", "Logits(rows=5, start=0, vocab_size=49152, temperature=2,"),
    ],
)
@in_own_process
def test_docs(tmp_path, page, shown):
    (script := tmp_path / "page.py").write_text("".join(code_blocks(page, "python")))
    assert shown in run(script, tmp_path)
