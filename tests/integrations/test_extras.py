"""The tools that we plug into must be there, in a release that we have tested."""

import importlib.metadata
import tomllib

import pytest
from support.docs import ROOT

from vllm_logits.integrations._versions import TESTED, require


@pytest.mark.parametrize("extra", TESTED)
def test_a_missing_or_untested_tool_is_named_with_the_fix(extra, monkeypatch):
    [bound] = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ][extra]
    if extra != "transformer-lens":  # It is installed only by `make test-other-tools`.
        require(extra)

    def missing(name):
        raise importlib.metadata.PackageNotFoundError(name)

    for version, cause in ((missing, "This needs"), (lambda _: "9.0", "not been tested")):
        monkeypatch.setattr(importlib.metadata, "version", version)
        with pytest.raises(ImportError, match=cause) as caught:
            require(extra)
        assert f"pip install '{bound}'" in str(caught.value)
