"""Finds the tests that start an engine or a server, which `make test-fast` leaves out.

conftest.py gives the `engine` marker to each test that can reach a function decorated with
`starts_engine`. A test that starts an engine in another way needs `@pytest.mark.engine`.
"""

import functools
import inspect
import types
from pathlib import Path

TESTS = str(Path(__file__).parents[1])
# conftest.py sets this to the running test's id if that test lacks the marker.
unmarked_test = None


def starts_engine(function):
    """Decorates a function that starts an engine or a server. It fails in an unmarked test."""

    @functools.wraps(function)
    def checked(*args, **kwargs):
        assert not unmarked_test, (
            f"{unmarked_test} starts an engine or a server. Add @pytest.mark.engine to it, so that "
            "`make test-fast` leaves it out."
        )
        return function(*args, **kwargs)

    checked.starts_engine = True
    return checked


@functools.cache
def reaches_engine(function):
    """Says whether `function` refers to a `starts_engine` function, directly or through helpers."""
    pending, seen = [function], set()
    while pending:
        if hasattr(function := pending.pop(), "starts_engine"):
            return True
        function = inspect.unwrap(function)
        if function not in seen and function.__code__.co_filename.startswith(TESTS):
            seen.add(function)
            pending += filter(inspect.isfunction, _named_by(function))
    return False


def _named_by(function):
    """Returns the globals that `function` names, and the members of support/ modules among them."""
    names = set(_names(function.__code__))
    named = [function.__globals__.get(name) for name in names]
    helpers = [x for x in named if inspect.ismodule(x) and x.__name__.startswith("support.")]
    return named + [getattr(module, name, None) for module in helpers for name in names]


def _names(code):
    """Yields the global and attribute names in `code`, and in the functions nested in it."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)
