import functools

import pytest
from support import vocabularies as make


@pytest.fixture(scope="package")
def folder(tmp_path_factory, preloaded):
    return tmp_path_factory.mktemp("vocabularies")


@pytest.fixture(scope="package")
def with_trl_template(folder):
    """Gives a tokenizer with one of TRL's templates, and our encoder for its model."""

    @functools.cache
    def build(name, around="$A"):
        tokenizer = make.byte_level(make.trl_template(name), around)
        stops = ("<|user|>", "<|observation|>") if name.startswith("glm") else ()
        model = make.save_model(folder / f"{name}{len(around)}", tokenizer, stops=stops)
        return tokenizer, make.encoder_of(model)

    return build


@pytest.fixture(scope="package")
def sentencepiece(folder):
    tokenizer = make.sentencepiece(folder / "sentencepiece", make.trl_template("mistral"))
    return tokenizer, make.encoder_of(make.save_model(folder / "sentencepiece", tokenizer))


@pytest.fixture(scope="package")
def gpt_oss(folder):
    tokenizer = make.harmony(folder / "gpt_oss")
    return tokenizer, make.encoder_of(make.save_model(folder / "gpt_oss", tokenizer, "gpt_oss"))
