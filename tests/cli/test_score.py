import json

import pytest
import torch
from support.commands import forked, installed
from support.models import tokenizer
from support.oracle import check_rows
from typer.testing import CliRunner

from vllm_logits import Head, Logits, kernels
from vllm_logits.cli import app, report


def test_json_and_the_saved_rows_match_transformers(models, oracle, tmp_path):
    options = ["--json", "--top-k", "2", "--save", tmp_path / "rows", "--dtype", "float32"]
    done = installed("score", models["llama"], "-", *options, stdin="\ufeffHi, é")
    assert done.returncode == 0, done.stderr
    assert ("CPU fallback" in done.stderr) == (not torch.cuda.device_count())
    assert len(done.stderr.splitlines()) <= 3  # and none of vLLM's log

    scored, ids = json.loads(done.stdout), tokenizer().encode("Hi, é")
    oracle.check_prompt(Logits.load(tmp_path / "rows"), ids, {"top_k": 2})
    assert [token["id"] for token in scored["tokens"]] == ids
    probabilities = oracle.logits(ids).softmax(1)
    want = probabilities[range(len(ids) - 1), ids[1:]]
    assert [t["probability"] for t in scored["tokens"][1:]] == pytest.approx(want, rel=1e-3)
    assert scored["perplexity"] == pytest.approx((-want.log().mean()).exp().item(), rel=1e-3)
    assert scored["next"]["top"][0]["id"] == probabilities[-1].argmax()


def test_a_long_file_from_windows_is_scored_in_windows(models, oracle, tmp_path):
    text = "".join(f"Line {number}, é\n" for number in range(100))
    (tmp_path / "long.txt").write_text(text, "utf-8-sig", newline="\r\n")
    options = ["--window", "100", "--stride", "70", "--save", tmp_path / "rows"]
    done = forked(
        "score", models["llama"], "--file", tmp_path / "long.txt", *options, "--dtype", "float32"
    )
    assert done.returncode == 0, done.stderr
    ids = tokenizer().encode(text)
    want = oracle.windowed(ids, 100, 70)
    check_rows(Logits.load(tmp_path / "rows"), want, [*ids[1:], -100], {"top_k": 3})
    perplexity = torch.nn.functional.cross_entropy(want[:-1], torch.tensor(ids[1:])).exp()
    count, shown = done.stdout.split(" tokens, perplexity ")
    assert (int(count), float(shown)) == (len(ids), pytest.approx(perplexity.item(), rel=1e-3))


def test_the_head_command_writes_the_models_head(models, oracle, tmp_path):
    done = forked("head", models["llama"], tmp_path / "head", "--dtype", "float32")
    assert done.returncode == 0, done.stderr
    assert torch.equal(Head.load(tmp_path / "head").weight, oracle.model.lm_head.weight)


def test_a_text_too_long_for_the_model_is_one_clear_error(models):
    done = forked("score", models["llama"], "a" * 600)
    assert (done.returncode, done.stdout) == (1, "")
    assert "The text has 600 tokens, and this model can score 511 at a time" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("arguments", "stdin", "message"),
    [
        (["model", ""], None, "The text is empty"),
        (["model", "-"], b"caf\xe9", "not UTF-8"),
        (["model", "text", "--save", "absent/rows"], None, "Cannot write absent/rows"),
        (["model"], None, "in one way"),
        (["model", "text", "--file", __file__], None, "in one way"),
        (["model", "--file", "absent.txt"], None, "absent.txt"),
        (["model", "text", "--stride", "4"], None, "Give window too"),
        (["--dtype", "float32", "model", "text"], None, "arguments first"),
    ],
)
def test_bad_input_is_refused_before_a_model_loads(arguments, stdin, message):
    result = CliRunner().invoke(app, ["score", *arguments], input=stdin)
    assert result.exit_code == 1
    assert message in result.stderr


def test_the_table_colours_by_surprise_and_text_stays_text(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    words = tokenizer()
    words.add_tokens(["[blink]", "\x1b]0;title\x07", "\u202e"])
    ids = words.encode("a[blink]\x1b]0;title\x07\u202e\n")
    logits = torch.zeros(len(ids), len(words))
    logits[0, ids[1]] = 20
    report.show(report.describe(kernels.reduce(logits, [*ids[1:], -100], 1), ids, words))
    shown = capsys.readouterr().out
    assert '\x1b[32m"[blink]"' in shown
    assert '\x1b[1;31m"\\x1b]0;title\\x07"' in shown
    assert '"\\u202e"' in shown
    assert '"\\n"' in shown
    assert not {"\x07", "\u202e"} & set(shown)
