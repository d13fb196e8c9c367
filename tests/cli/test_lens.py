"""`vllm-logits lens`."""

import re

import pytest
from support.commands import fails, forked, succeeds
from support.engines import FIRST_LAYER
from support.models import tokenizer
from support.oracle import Oracle

from vllm_logits.cli import lens_output
from vllm_logits.cli.lens_output import Predictions
from vllm_logits.escaping import quote

ENGINE = ["--dtype", "float32", "--gpu-memory-utilization", "0.2"]
HOSTILE = ["\x1b[31m", "$\\bad{$", "[bold]", "\N{CJK UNIFIED IDEOGRAPH-4E2D}\n", "x" * 200]


def test_the_table_has_each_layers_best_token(models, tmp_path):
    model, plot = models["deep_llama"], tmp_path / "lens.png"
    printed = succeeds(forked("lens", model, "Hello", "--start=-3", "--plot", plot, *ENGINE))
    header, _, *lines = printed.splitlines()
    assert header.split() == ["layer", '"l"', '"l"', '"o"']
    oracle, words = Oracle(model), tokenizer()
    for layer, line in zip(range(FIRST_LAYER, 13), lines, strict=False):
        best = oracle.logits(words.encode("Hello"), layer)[-3:].softmax(1).max(1)
        cells = re.findall(r'(\d+)% "((?:[^"\\]|\\.)*)"', line)
        assert int(line.split()[0]) == layer
        for (percent, token), probability, token_id in zip(cells, *best, strict=True):
            assert abs(int(percent) - 100 * probability) < 0.51
            if (text := words.decode(token_id)).isalnum():
                assert token == text
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("family", "arguments", "message"),
    [
        ("llama", ["x" * 70], "has 70 tokens, and a lens shows 1 to 64 positions. Give a --start"),
        ("llama", [""], "The text is empty"),
        ("llama", ["Hi", "--layers", "1,a"], "--layers must be a list"),
        ("llama", ["Hi", "--layers", "7"], "names layer 7, but this model has 2 blocks"),
        ("llama", ["Hi", "--plot", "lens.bmp9"], "--plot cannot write lens.bmp9"),
        ("gemma2", ["Hi"], "--model-impl transformers"),
    ],
)
def test_bad_input(models, family, arguments, message):
    fails(forked("lens", models[family], *arguments, *ENGINE), message)


def test_tokens_stay_text_and_a_narrow_terminal_gets_several_tables(capsys, monkeypatch, tmp_path):
    found = Predictions([0, 4], HOSTILE, [HOSTILE] * 2, [[0.001] * 5, [0.9] * 4 + [float("nan")]])
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "50")
    monkeypatch.delenv("NO_COLOR", raising=False)
    lens_output.show(found)
    printed = capsys.readouterr().out
    assert '\x1b[32m 90% "[bold]"' in printed  # It is green.
    assert '\x1b[1;31m  0% "[bold]"' in printed
    plain = re.sub(r"\x1b\[[\d;]*m", "", printed)
    assert plain.count("layer ") > 1
    assert max(map(len, plain.splitlines())) <= 50
    assert all(plain.count(quote(token)) == 3 for token in HOSTILE[:4])

    lens_output.plot(found, "$a_$", tmp_path / "lens.svg")
    [image] = (axes := lens_output.figure_of(found, "").axes[0]).images
    assert image.get_array()[1, 0] == 0.9
    assert [axes.texts[i].get_text() for i in (0, 3)] == [r"\x1b[31m", r"\u4e2d\n"]
