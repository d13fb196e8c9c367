"""The seam check notices what has changed in vLLM, and lists all that the plugin relies on."""

import argparse
import ast
import asyncio
import concurrent.futures
import contextlib
import contextvars
import datetime
import hashlib
import http
import inspect
import ipaddress
import logging
import os
import pkgutil
import re
import shutil
from pathlib import Path

import jinja2
import numpy as np
import prometheus_client
import pydantic
import pytest
import torch
import vllm
from fastapi import FastAPI, Request
from support.docs import ROOT
from support.engines import VLLM, in_own_process

from vllm_logits.plugin import install
from vllm_logits.plugin.compat import survey, versions

SEAMS, PLUGIN = versions.seams(), ROOT / "vllm_logits/plugin"
RUNNER, OUTPUTS = "v1/worker/gpu/model_runner.py", "v1/engine/output_processor.py"


def copy_seams(folder):
    installed = Path(vllm.__file__).parent
    for seam in SEAMS:
        stem = installed.joinpath(*seam.module.split(".")[1:])
        source = stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py")
        (copy := folder / source.relative_to(installed)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(source, copy)
    return installed


def test_the_installed_release_has_every_seam():
    assert survey.missing(SEAMS, Path(vllm.__file__).parent) == []


@pytest.mark.parametrize(
    ("version", "is_edited", "is_surveyed"),
    [
        ("{}.0", False, False),
        ("{}.0+cu129", False, False),
        ("{}.0", True, True),
        ("{}.1", False, True),
        ("{}.0+g1a2b3c4", False, True),
        ("{}.1rc1.dev12", False, True),
        ("9.0.0", False, True),
    ],
)
@in_own_process
def test_only_an_unchanged_tested_release_starts_without_a_survey(
    tmp_path, version, is_edited, is_surveyed
):
    copy_seams(package := tmp_path / "vllm")
    (record := tmp_path / "vllm-1.dist-info/RECORD").parent.mkdir()
    record.touch()
    if is_edited:
        os.utime(package / RUNNER, (0, record.stat().st_mtime + 1))
    surveys, vllm.__file__ = [], str(package / "__init__.py")
    versions._version = lambda: version.format(versions.TESTED.split()[-1])
    survey.missing = lambda *given: surveys.append(given) or []
    install.install.__wrapped__()
    assert bool(surveys) == is_surveyed


@pytest.mark.parametrize(
    ("file", "old", "new", "lacking"),
    [
        ("v1/core/sched/scheduler.py", "def update_from_output", "def update", "Scheduler.update"),
        (RUNNER, "self, req_id: str) -> bool", "self, i)", "_remove_request(req_id)"),
        (RUNNER, "self, req_id: str) -> bool", "self, req_id, why=0)", "it now takes why"),
        (RUNNER, "self, req_id: str) -> bool", "self, req_id, *, why)", "it now takes why"),
        (RUNNER, "def _remove_request", "async def _remove_request", "_remove_request(req_id)"),
        # A wrapper would pass these on, though they may be indexed by a list that we touch.
        (OUTPUTS, "list[EngineCoreOutput],\n", "list, timing=0,\n", "process_outputs(engine_core"),
        (OUTPUTS, "    ) -> OutputProcessorOutput", "ranks=None) -> int", "it now takes ranks"),
        (OUTPUTS, "    ) -> OutputProcessorOutput", "**rest) -> int", "it now takes **rest"),
        ("entrypoints/serve/middleware/register.py", "...],\n):", "...], hub):", "now takes hub"),
        ("v1/worker/gpu/input_batch.py", "cu_num_logits", "bounds", "InputBatch.cu_num_logits"),
        ("v1/worker/gpu/async_utils.py", "class AsyncOutput(", "class Pending(", ".AsyncOutput"),
        ("distributed/parallel_state.py", "def get_pcp_group", "def pcp", "get_pcp_group"),
        *[("models/deepseek_v41/nvidia/model.py", "kv_source_layer_ids", "ids", "kv_source_layer")]
        * (VLLM > (0, 31)),
    ],
)
def test_a_change_is_noticed_in_modules_not_yet_imported(tmp_path, file, old, new, lacking):
    installed = copy_seams(tmp_path)
    own = [seam for seam in SEAMS if f"vllm/{file}" == seam.module.replace(".", "/") + ".py"]
    own += [seam for seam in SEAMS if "register" in file and seam.module.endswith("launchers.app")]
    assert survey.missing(own, tmp_path) == []
    (tmp_path / file).write_text((installed / file).read_text().replace(old, new))
    [found] = survey.missing(own, tmp_path)
    assert lacking in found


def test_a_signature_is_open_only_if_its_wrapper_passes_on_the_rest():
    for signature, name in (each for seam in SEAMS for each in seam.wraps.items()):
        wrapper = pkgutil.resolve_name(f"vllm_logits.plugin.{name}")
        kinds = {each.kind.name for each in inspect.signature(wrapper).parameters.values()}
        assert ("..." in signature) == ({"VAR_POSITIONAL", "VAR_KEYWORD"} <= kinds), name


def nodes(*files):
    return [node for file in files for node in ast.walk(ast.parse(file.read_text()))]


def test_all_that_is_imported_is_listed():
    listed = [
        f"{seam.module}:{name}"
        for seam in SEAMS
        for name in ([seam.cls] if seam.cls else seam.uses.split())
    ]
    imported = {
        f"{node.module}:{alias.name}"
        for node in nodes(*PLUGIN.rglob("*.py"))
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "vllm"
        for alias in node.names
    }
    imported -= {"vllm.outputs:RequestError"} if VLLM < (0, 33) else set()  # only then imported
    for name in imported - {"vllm:envs", "vllm.platforms:current_platform"}:
        same_name = (each for each in listed if each.split(":")[1] == name.split(":")[1])
        assert pkgutil.resolve_name(name) in map(pkgutil.resolve_name, same_name), name
    assert len(imported) > 15


def test_all_that_is_read_is_listed():
    """Each attribute's name is ours, a library's, or in a seam. One that is two of these passes."""
    known = set(re.findall(r"\w+", repr([vars(seam) for seam in SEAMS])))
    for file in ("versions.py", "dynamo/install.py"):
        known |= set(re.findall(r"\w+", (PLUGIN / file).read_text()))
    for node in nodes(*(ROOT / "vllm_logits").rglob("*.py")):
        match node:
            case ast.ClassDef(body=body):
                known |= survey._names(body)
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                known.add(name)
    libraries = [
        str,
        bytes,
        re.Pattern,
        list,
        dict,
        set,
        memoryview,
        Exception,
        Path,
        http.HTTPStatus.OK,
    ]
    libraries += [torch, torch.Tensor, torch.nn.functional, torch.distributed, torch.nn.Module]
    libraries += [np.ndarray, np.empty(0).flags, logging.Logger, contextlib.ExitStack, argparse]
    libraries += [asyncio.Task, asyncio.Queue, asyncio.AbstractEventLoop, contextvars.ContextVar]
    libraries += [concurrent.futures.Executor, inspect.Signature, inspect.BoundArguments]
    libraries += [
        datetime.date,
        hashlib.sha256(),
        ipaddress.IPv6Address,
        torch.cuda,
        jinja2.Environment,
        pydantic.BaseModel,
        prometheus_client.Gauge,
        FastAPI,
        Request,
    ]
    known |= {name for each in libraries for name in dir(each)}
    known |= {
        "prompt_logits",
        "response_token_ids",
        "logits_encoder",
    }  # which we add to vLLM's objects
    known |= {"scope", "message", "model_type"}
    unknown = set()
    for file in PLUGIN.rglob("*.py"):
        if file.stem not in ("mailbox", "patching", "survey"):  # which touch no object of vLLM's
            own = nodes(file)
            imports = (x for x in own if isinstance(x, ast.Import | ast.ImportFrom))
            ours = (x for x in imports if getattr(x, "module", "").split(".")[0] != "vllm")
            modules = {alias.asname or alias.name for each in ours for alias in each.names}
            reads = (x for x in own if isinstance(x, ast.Attribute) and not x.attr.startswith("_"))
            unknown |= {x.attr for x in reads if getattr(x.value, "id", None) not in modules}
    assert unknown - known == set()
