"""Describes the documented interface as plain data, and records it for a release.

A program that follows the user docs of the latest release must keep working. tests/data/releases
holds the record of that release, and tests/project/test_releases.py compares today's code with it.

To record a release, check it out and run this in tests/. It replaces the previous record.

    python -c 'import conftest, support.surface; support.surface.record("COMMIT")'

A name is recorded only if the docs write it as code. Read the new record's diff, since a word can
also appear there with another meaning. Add any such name to `COINCIDENCES`.
"""

import dataclasses
import fnmatch
import importlib.metadata
import inspect
import json
import re
import tempfile
import typing
from pathlib import Path

import torch
import typer.main

import vllm_logits
from support.docs import ROOT
from vllm_logits import Client, Head, Logits, ServerError, cli, open_store, transforms
from vllm_logits.request.settings import Settings

DATA = ROOT / "tests/data"
[RECORD] = (DATA / "releases").glob("*.json")
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
# These are not documented, although the docs have the same word as code. `f(name)` stands for the
# name of one parameter, `f()` for all the parameters, and `*` for any text.
COINCIDENCES = (
    *("Head()", "Logits()", "ServerError()", "*.__*__()"),
    *("Head.bias", "Head.scale", "Head.soft_cap", "Head.weight", "Head.*_size"),
    *("LogitsParams.*", "View.*", "reply.read", "store.path"),
    *("Head.*(path)", "Head.view(result)", "transforms.*(logits)", "transforms.*(texts)"),
)
_SPECIAL_METHODS = ("call", "len", "getitem", "enter", "exit", "aenter", "aexit")
_VIEW = {"dense": True, "top_k": 2, "gather": [3, 1], "sample": 3, "seed": 1, "max_pool": True}
_VIEW |= {"temperature": 0.5, "dtype": "float16"}
# The prompt's spans leave a gap, so that its rows come with `positions`.
_LOGITS = {"prompt": _VIEW | {"hidden": True, "spans": [[0, 1], [2, 4]]}}
_LOGITS |= {"output": _VIEW, "processed": _VIEW}
_SAMPLING = {"max_tokens": 2, "ignore_eos": True}
_COMPLETION = _SAMPLING | {"return_token_ids": True, "prompt": [50, 60, 70, 80]}
_CHAT = _SAMPLING | {"return_token_ids": True, "messages": [{"role": "user", "content": "Hi"}]}
_BODIES = {
    "/v1/completions": _COMPLETION,
    "/v1/chat/completions": _CHAT,
    "/invocations": _COMPLETION,
    "/inference/v1/generate": {"token_ids": [50, 60, 70, 80], "sampling_params": _SAMPLING},
}
# The docs tell users to let these through a proxy. Only our client reads their replies.
_CLIENT_ROUTES = ("/v1/logits/head", "/v1/logits/model", "/v1/logits/tokenize")


def released(section):
    return json.loads(RECORD.read_text())[section]


def python_api():
    """Maps each public name to its parameters, or to None if it is not a function.

    Classes that the package does not export are reached as a user reaches them, so they are free
    to move and to be renamed. Their keys here are the names of variables in the docs.
    """
    exported = {
        f"{module.__name__}.{name}".removeprefix("vllm_logits."): getattr(module, name)
        for module in (vllm_logits, vllm_logits.kernels, transforms)
        for name in module.__all__
    }
    returned = {
        f"{name}()": result
        for name, each in exported.items()
        if inspect.isfunction(each) and hasattr(result := _returns(each), "_fields")  # NamedTuples
    }
    reply, store = typing.get_args(_returns(Client.stream))[0], open_store(DATA / "store-v1")
    [output] = typing.get_args(typing.get_type_hints(reply)["outputs"])
    returned |= {"reply": reply, "reply.outputs[i]": output, "store": store, "store[i]": store[0]}
    # Only an instance shows the attributes that `__init__` sets.
    instances = {"Head": store.head, "ServerError": ServerError("")}
    return _describe(exported) | _members(instances | returned)


def integrations():
    """Returns the same as `python_api` for TRL and lm-evaluation-harness, which import slowly."""
    from lm_eval.api.registry import get_model

    from vllm_logits.integrations import lm_eval, trl  # noqa: F401  (It registers the back end.)

    found = _describe({f"integrations.trl.{name}": getattr(trl, name) for name in trl.__all__})
    return found | {"vllm-logits": _parameters(get_model("vllm-logits"))}


def _returns(function):
    return inspect.signature(function).return_annotation


def _describe(things):
    """Describes each thing, and also the members of those that are classes."""
    found = {name: _parameters(each) if callable(each) else None for name, each in things.items()}
    return found | _members({name: each for name, each in things.items() if inspect.isclass(each)})


def _members(owners):
    """Describes the public members that our code defines on each class or instance."""
    found = {}
    for path, owner in owners.items():
        cls = owner if inspect.isclass(owner) else type(owner)
        names = [*vars(owner)]
        for base in cls.__mro__:
            if base.__module__.startswith("vllm_logits"):
                names += [*inspect.get_annotations(base), *vars(base)]
        for name in sorted(set(names)):
            if not name.startswith("_") or name in (f"__{each}__" for each in _SPECIAL_METHODS):
                member = getattr(cls, name, None)
                found[f"{path}.{name}"] = (
                    _parameters(member) if inspect.isroutine(member) and callable(member) else None
                )
    return found


def _parameters(function):
    """Returns `[name, kind, repr of the default]` for each parameter. A required one has None."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
        if p.name != "self"
    ]


def command_line():
    """Maps each command's flags, and its arguments by position, to their defaults.

    A flag with a fixed set of values also has an entry for each, as in "export --layout=axolotl".
    """
    found = {}
    for name, command in typer.main.get_command(cli.app).commands.items():
        arguments = [p for p in command.params if p.param_type_name == "argument"]
        for p in command.params:
            flags = [arguments.index(p)] if p in arguments else [*p.opts, *p.secondary_opts]
            hint = typing.get_type_hints(command.callback)[p.name]
            choices = typing.get_args(hint) if typing.get_origin(hint) is typing.Literal else ()
            for flag in flags:
                found[f"{name} {flag}"] = "required" if p.required else repr(p.default)
                found |= {f"{name} {flag}={each}": None for each in choices}
    return found


def settings():
    return json.loads(json.dumps(dataclasses.asdict(Settings())))


def packaging():
    package = importlib.metadata.distribution("vllm-logits")
    extras = [f"extra {name}" for name in package.metadata.get_all("Provides-Extra")]
    return extras + [f"{point.group} {point.name}" for point in package.entry_points]


def draws():
    """Returns the ids that a few seeds sample, from logits that are exact in any arithmetic."""
    found = {}
    for vocab_size, seed, temperature in (
        (1, 0, 1),
        (5, 1, 1),
        (1001, -7, 0.7),
        (50_257, 2**62, 3),
    ):
        head = Head((torch.arange(vocab_size)[:, None] * torch.tensor([7, 13]) % 64 - 32) / 8)
        states = Logits(start=3, vocab_size=vocab_size, hidden=torch.tensor([[1.0, 0], [0.5, 1]]))
        ids = head.view(states, sample=12, seed=seed, temperature=temperature).sample_ids
        found[f"{vocab_size} {seed} {temperature}"] = ids.tolist()
    return found


def routes(server):
    """Maps each route and encoding to the outline of its reply. Also lists our routes and metrics.

    The server needs `--enable-scale-out`, for the token route.
    """
    found = {}
    for route, fields in _BODIES.items():
        for encoding in ("base64", "json"):
            body = fields | {"logits": _LOGITS | {"encoding": encoding}}
            reply = server.http.post(route, json=body).raise_for_status().json()
            found[f"{route} {encoding}"] = outline(reply, r"logits|token_ids")
            events = server.http.post(route, json=body | {"stream": True}).text.split("\n\n")
            chunks = [json.loads(event.removeprefix("data: ")) for event in events[:-2]]
            found[f"{route} {encoding} stream"] = outline(chunks, r"logits")
        found[f"{route} binary"] = _binary_outline(server, route, _LOGITS, r"dtype$|__metadata__")
    # Without gaps between its rows, a binary reply must keep the older format version.
    found["binary without gaps"] = _binary_outline(
        server, "/v1/completions", {"prompt": {"start": 1}}, "__metadata__"
    )
    found["client routes"] = [p for p in _CLIENT_ROUTES if server.http.get(p).status_code != 404]
    series = re.findall(r"^vllm_logits_\S+", server.http.get("/metrics").text, re.M)
    return found | {"/metrics": sorted(name for name in series if "_created" not in name)}


def _binary_outline(server, route, logits, pattern):
    body = _BODIES[route] | {"logits": logits | {"encoding": "binary"}}
    content = server.http.post(route, json=body).raise_for_status().content
    return outline(json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")]), pattern)


def score_json(model):
    """Returns the outline of what `vllm-logits score --json` prints. This starts an engine."""
    from support.commands import forked, succeeds

    return outline(json.loads(succeeds(forked("score", model, "Hi", "--json"))))


def outline(value, pattern=""):
    """Returns the paths in a JSON value that match `pattern`, each with its type or fixed value."""

    def walk(value, path):
        if isinstance(value, dict):
            for key, each in value.items():
                yield from walk(each, f"{path}.{key}")
        elif isinstance(value, list):
            for each in value:
                yield from walk(each, f"{path}[]")
        elif path.endswith(("dtype", "format", "format_version")):
            yield f"{path} {value}"
        elif value is not None and not re.search(r"logits.*\[\]$", path):
            yield f"{path} {type(value).__name__}"
        elif value is not None:  # An array's values have no single type, since -inf is a string.
            yield path

    return sorted({line for line in walk(value, "") if re.search(pattern, line.split()[0])})


class UserDocs:
    """The code that a checkout's user docs show: inline code, code blocks and the examples."""

    def __init__(self, root):
        pages = [root / "README.md", *root.glob("docs/*.md")]
        texts = [page.read_text() for page in pages if page.name != "architecture.md"]
        code = re.compile(r"```.*?```|`[^`]+`", re.S)
        snippets = [snippet for text in texts for snippet in code.findall(text)]
        snippets += [script.read_text() for script in root.glob("examples/*.py")]
        self._code = "\n".join(snippets)

    def show(self, word):
        """Returns whether the docs have `word` as code, and not only inside a longer name."""
        return bool(re.search(rf"(?<![\w-]){re.escape(word)}(?![\w-])", self._code))

    def filter_api(self, api):
        """Returns the documented names of `api`, each with its documented parameters."""
        kept = {}
        for path, parameters in api.items():
            name = path.split(".")[-1]
            if (name.startswith("__") or self.show(name)) and not _is_coincidence(path):
                is_called = parameters is not None and not _is_coincidence(f"{path}()")
                kept[path] = self._filter_parameters(path, parameters) if is_called else None
        return kept

    def _filter_parameters(self, path, parameters):
        """A positional parameter whose name the docs do not show stays, with None as its name."""
        kept = []
        for name, kind, default in parameters:
            if kind.startswith("VAR_"):
                kept.append([None, kind, None])
            elif self.show(name) and not _is_coincidence(f"{path}({name})"):
                kept.append([name, kind, default])
            elif kind in POSITIONAL and default is None:
                kept.append([None, kind, None])
        return kept

    def filter_commands(self, entries):
        """Returns the entries of `command_line` whose command, flag and value are documented."""
        return {
            entry: default
            for entry, default in entries.items()
            if all(word.isdigit() or self.show(word) for word in re.split("[ =]", entry))
            and not _is_coincidence(entry)
        }


def _is_coincidence(name):
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in COINCIDENCES)


def without_engine(docs):
    """Returns the sections of a release's record that need no engine."""
    return {
        "python_api": docs.filter_api(python_api()),
        "integrations": docs.filter_api(integrations()),
        "command_line": docs.filter_commands(command_line()),
        "settings": {name: value for name, value in settings().items() if docs.show(name)},
        "packaging": [entry for entry in packaging() if docs.show(entry.split()[1])],
        "draws": draws(),
    }


def with_engine(docs):
    """Returns the other sections. A path in a reply stays only if all its keys are documented."""
    from support.models import TinyModels
    from support.servers import serve

    def documented(lines):
        keys = re.compile(r"\b[a-z]\w*")
        return [line for line in lines if all(map(docs.show, keys.findall(line.split()[0])))]

    with tempfile.TemporaryDirectory() as folder:
        model = TinyModels(Path(folder))["llama"]
        with serve(model, enable_scale_out=True) as server:
            replies = {request: documented(lines) for request, lines in routes(server).items()}
        return {"score_json": documented(score_json(model)), "routes": replies}


def write(release, sections):
    """Replaces the record. Each entry gets a line of its own, which keeps the diff readable."""
    texts = (
        f'"{name}": {{\n' + ",\n".join(json.dumps({k: v})[1:-1] for k, v in part.items()) + "\n}"
        if isinstance(part, dict)
        else json.dumps({name: part})[1:-1]
        for name, part in sections.items()
    )
    RECORD.rename(RECORD.with_stem(release)).write_text("{\n" + ",\n".join(texts) + "\n}\n")


def record(release):
    docs = UserDocs(ROOT)
    engine_sections = with_engine(docs)  # It forks an engine, so it runs before TRL is imported.
    write(release, without_engine(docs) | engine_sections)
