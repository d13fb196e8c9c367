"""We rely on parts of these tools that any release may change, so only tested ones are let in."""

import importlib.metadata

from packaging.specifiers import SpecifierSet

# By our extra: the tool, and its tested releases.
TESTED = {"trl": ("trl", ">=1.20,<1.22"), "eval": ("lm-eval", ">=0.4.13,<0.4.14")}


def require(extra: str) -> None:
    tool, releases = TESTED[extra]
    fix = f"Install our {extra} extra, or run: pip install '{tool}{releases}'"
    try:
        version = importlib.metadata.version(tool)
    except importlib.metadata.PackageNotFoundError:
        raise ImportError(f"This needs {tool}. {fix}") from None
    if not SpecifierSet(releases).contains(version, prereleases=True):
        raise ImportError(f"vllm-logits has not been tested with {tool} {version}. {fix}")
