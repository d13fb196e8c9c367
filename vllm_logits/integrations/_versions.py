"""Refuses untested releases of other tools, since we rely on internals that they may change."""

import importlib.metadata

from packaging.specifiers import SpecifierSet

# This maps the name of our extra to the tool's package and its tested releases.
TESTED = {
    "trl": ("trl", ">=1.20,<1.22"),
    "eval": ("lm-eval", ">=0.4.13,<0.4.14"),
    "transformer-lens": ("transformer-lens", ">=4.5,<4.6"),
}


def require(extra: str) -> None:
    tool, releases = TESTED[extra]
    fix = f"Install our {extra} extra, or run: pip install '{tool}{releases}'"
    try:
        version = importlib.metadata.version(tool)
    except importlib.metadata.PackageNotFoundError:
        raise ImportError(f"This needs {tool}. {fix}") from None
    if not SpecifierSet(releases).contains(version, prereleases=True):
        raise ImportError(f"vllm-logits has not been tested with {tool} {version}. {fix}")
