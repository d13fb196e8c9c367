"""What users can rely on, as plain data. tests/data/releases holds it for each release.

To record one, run this in tests/:
python -c 'import conftest, support.surface; support.surface.record("COMMIT")'
"""

import dataclasses
import functools
import importlib.metadata
import inspect
import json
import re
import tempfile
from pathlib import Path

import torch
import typer.main

import vllm_logits
from support.models import tokens
from vllm_logits import Head, Logits, cli, store
from vllm_logits.client.replies import Choice, Reply
from vllm_logits.request.settings import Settings

DATA = Path(__file__).parents[1] / "data"
RELEASES = {file.stem: file for file in sorted((DATA / "releases").glob("*.json"))}
_PROTOCOLS = ("init", "call", "len", "getitem", "iter", "enter", "exit", "aenter", "aexit")
_VIEW = {"dense": True, "top_k": 2, "gather": [3, 1], "sample": 3, "seed": 1, "max_pool": True}
_VIEW |= {"temperature": 0.5, "dtype": "float16"}
_ASK = {"prompt": _VIEW | {"hidden": True, "start": 1}, "output": _VIEW, "processed": _VIEW}
_BODY = {"max_tokens": 2, "ignore_eos": True, "return_token_ids": True}
_PROMPTS = {
    "/v1/completions": {"prompt": tokens(4)},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}]},
    "/invocations": {"prompt": tokens(4)},
}


def released(name):
    return json.loads(RELEASES[name].read_text())


def python_api():
    """Maps each public name to its parameters, or to None if it is not called."""
    modules = (vllm_logits, vllm_logits.kernels, vllm_logits.transforms)
    things = {f"{m.__name__}.{name}": getattr(m, name) for m in modules for name in m.__all__}
    things |= {each.__name__: each for each in (Reply, Choice, store.Store, store.Record)}
    found = {}
    for name, thing in things.items():
        found[name] = _parameters(thing) if inspect.isfunction(thing) else None
        if inspect.isclass(thing):
            fields = dataclasses.fields(thing) if dataclasses.is_dataclass(thing) else ()
            found |= {f"{name}.{f.name}": None for f in fields if not f.name.startswith("_")}
            for member, value in inspect.getmembers(thing):
                if member.strip("_") in _PROTOCOLS or not member.startswith("_"):
                    is_ours = getattr(value, "__module__", "").startswith("vllm_logits")
                    if is_ours or isinstance(value, property | functools.cached_property):
                        found[f"{name}.{member}"] = _parameters(value) if callable(value) else None
    return found


def _parameters(function):
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def command_line():
    """Maps each command's flags, and its arguments by place, to their defaults."""
    found = {}
    for name, command in typer.main.get_command(cli.app).commands.items():
        arguments = [p for p in command.params if p.param_type_name == "argument"]
        for p in command.params:
            flags = [arguments.index(p)] if p in arguments else [*p.opts, *p.secondary_opts]
            default = "required" if p.required else repr(p.default)
            found |= {f"{name} {flag}": default for flag in flags}
    return found


def settings():
    return json.loads(json.dumps(dataclasses.asdict(Settings())))


def packaging():
    package = importlib.metadata.distribution("vllm-logits")
    extras = [f"extra {name}" for name in package.metadata.get_all("Provides-Extra")]
    return extras + [f"{point.group} {point.name}" for point in package.entry_points]


def draws():
    """What seeds give for logits that are exact in any arithmetic."""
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
    """Maps each route and encoding to the outline of its reply."""
    found = {}
    for route, prompt in _PROMPTS.items():
        for encoding in ("base64", "json"):
            body = _BODY | prompt | {"logits": _ASK | {"encoding": encoding}}
            reply = server.http.post(route, json=body).raise_for_status().json()
            found[f"{route} {encoding}"] = outline(reply, r"logits|token_ids")
            events = server.http.post(route, json=body | {"stream": True}).text.split("\n\n")
            chunks = [json.loads(event.removeprefix("data: ")) for event in events[:-2]]
            found[f"{route} {encoding} stream"] = outline(chunks, r"logits")
        body = _BODY | prompt | {"logits": _ASK | {"encoding": "binary"}}
        content = server.http.post(route, json=body).raise_for_status().content
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        found[f"{route} binary"] = outline(header)
    series = re.findall(r"^vllm_logits_\S+", server.http.get("/metrics").text, re.M)
    return found | {"/metrics": sorted(name for name in series if "_created" not in name)}


def printed_json(model):
    from support.commands import forked, succeeds

    commands = {"score": (model, "Hi"), "compare": (DATA / "store-v1", DATA / "store-v1")}
    return {
        name: outline(json.loads(succeeds(forked(name, *arguments, "--json"))))
        for name, arguments in commands.items()
    }


def outline(value, pattern=""):
    """The paths in a JSON value that match `pattern`, each with its type or its fixed value."""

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
        elif value is not None:  # in an array, -inf is a string
            yield path

    return sorted({line for line in walk(value, "") if re.search(pattern, line)})


def record(release):
    """Writes one entry on each line."""
    from support.models import TinyModels
    from support.servers import serve

    with tempfile.TemporaryDirectory() as folder:
        model = TinyModels(Path(folder))["llama"]
        with serve(model) as server:
            surface = {"routes": routes(server), "printed_json": printed_json(model)}
    for part in (python_api, command_line, packaging, draws, settings):
        surface[part.__name__] = part()
    sections = (
        f'"{name}": {{\n' + ",\n".join(json.dumps({k: v})[1:-1] for k, v in part.items()) + "\n}"
        if isinstance(part, dict)
        else json.dumps({name: part})[1:-1]
        for name, part in surface.items()
    )
    (DATA / f"releases/{release}.json").write_text("{\n" + ",\n".join(sections) + "\n}\n")
