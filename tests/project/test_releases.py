"""A program that follows the user docs of the latest release keeps working.

These tests compare today's interface with the release's record, which support/surface.py makes.
test_released_routes.py does the same over HTTP, and test_released_files.py checks stored files.
"""

import multiprocessing

import pytest
from support import surface
from support.docs import ROOT
from support.surface import POSITIONAL, released

# Since the release, what these do by default has changed on purpose. `allowed_views` gives less to
# callers that are not local, and `Head.view` keeps the temperature of the rows that it is given.
# Their declared defaults are still the recorded ones, so the comparisons below exempt nothing.
CHANGED_DEFAULTS = ("allowed_views", "Head.view")


def incompatibilities(old, new):
    """Yields each reason why a call that fits the parameters `old` might not fit `new`.

    A positional parameter of `old` has None as its name if the docs do not show the name.
    """
    unmatched = list(new)
    for position, (name, kind, default) in enumerate(old):
        if kind.startswith("VAR_"):
            candidates = [p for p in new if p[1] == kind]
        elif kind in POSITIONAL:
            candidates = [p for p in new[position : position + 1] if p[1] == kind]
        else:
            candidates = new
        match = next((p for p in candidates if name in (None, p[0])), None)
        if match is None:
            yield f"{name or kind} at position {position} is gone or has moved"
            continue
        unmatched.remove(match)
        if default not in (None, match[2]):
            yield f"{name} has the default {match[2]}, not {default}"
    for name, kind, default in unmatched:
        if default is None and not kind.startswith("VAR_"):
            yield f"{name} is new and required"


def assert_compatible(old, new):
    assert old.keys() - new.keys() == set()
    functions = [name for name in old if old[name] is not None]
    assert [(f, why) for f in functions for why in incompatibilities(old[f], new[f])] == []


def test_names_arguments_and_defaults():
    assert_compatible(released("python_api"), surface.python_api())


def test_the_names_and_arguments_of_the_integrations():
    """They are imported in a child process, which keeps TRL out of the other tests' engines."""
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert_compatible(released("integrations"), pool.apply(surface.integrations))


def test_commands_flags_and_defaults():
    old, new = released("command_line"), surface.command_line()
    assert old.keys() - new.keys() == set()
    assert [flag for flag in old if old[flag] not in ("required", new[flag])] == []
    commands = {flag.split()[0] for flag in old}
    required = {flag for flag in new if new[flag] == "required" and flag.split()[0] in commands}
    assert [flag for flag in required if old.get(flag) != "required"] == []


def test_engine_settings_and_their_defaults():
    old, new = released("settings"), surface.settings()
    old["allowed_views"].append("layers")  # The default allows every view, and this one is newer.
    assert {name: new[name] for name in old} == old


@pytest.mark.parametrize("name", CHANGED_DEFAULTS)
def test_a_changed_default_has_an_upgrade_step(name):
    assert f"`{name}`" in (ROOT / "CHANGELOG.md").read_text()


def test_extras_and_entry_points():
    assert set(released("packaging")) - set(surface.packaging()) == set()


def test_a_seed_gives_the_same_draws():
    assert surface.draws() == released("draws")


@pytest.mark.engine
def test_the_json_that_score_prints(models):
    assert set(released("score_json")) - set(surface.score_json(models["llama"])) == set()
