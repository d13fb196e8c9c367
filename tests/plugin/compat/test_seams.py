"""The seam check notices what has changed in vLLM, and the seams list all that we rely on."""

import ast
import inspect
import os
import pkgutil
import re
import shutil
from pathlib import Path

import pytest
import vllm
from support import vllm_uses
from support.docs import ROOT
from support.engines import VLLM, in_own_process

from vllm_logits.plugin import install
from vllm_logits.plugin.compat import survey, versions
from vllm_logits.plugin.compat.seams import method_of
from vllm_logits.plugin.dynamo import install as dynamo_install

SEAMS, PACKAGE = versions.seams(), ROOT / "vllm_logits"
RUNNER, OUTPUTS = "v1/worker/gpu/model_runner.py", "v1/engine/output_processor.py"
# Attributes of objects that our source has no type for, but that do not belong to vLLM.
NOT_VLLMS = {
    "Python": "aclose get name done set_defaults ipv4_mapped is_loopback",
    "numpy": "tolist flags writeable",
    "torch.Tensor": "all float isfinite min ndim numel shape stride to view",
    "torch.device": "type",
    "torch.nn.Module": "modules parameters register_forward_pre_hook",
    "FastAPI": "add_api_route add_middleware json scope",
    "pydantic": "model_copy model_dump model_extra model_validate",
    "transformers": "model_type name_or_path hc_mult attn_res_block_size kv_lora_rank",
    "ours": "prompt_logits logits processed_logits response_token_ids begin code length parts "
    "score",
}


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


@pytest.fixture(scope="module")
def sources():
    """The syntax tree of each source file. The CPU fallback has a guard of its own."""
    files = (file.relative_to(PACKAGE) for file in PACKAGE.rglob("*.py"))
    return {x: ast.parse((PACKAGE / x).read_text()) for x in files if x.parts[0] != "cpu"}


def test_all_that_is_imported_is_listed(sources):
    listed = [
        f"{seam.module}:{name}"
        for seam in SEAMS
        for name in ([seam.cls] if seam.cls else seam.uses.split())
    ]
    imported = {
        f"{module}:{name}"
        for tree in sources.values()
        for module, name, _ in vllm_uses.imports(tree)
    }
    imported -= {"vllm.outputs:RequestError"} if VLLM < (0, 33) else set()  # 0.33 added it.
    for name in imported - {"vllm:", "vllm:envs", "vllm.platforms:current_platform"}:
        same_name = (each for each in listed if each.split(":")[1] == name.split(":")[1])
        assert pkgutil.resolve_name(name) in map(pkgutil.resolve_name, same_name), name
    assert len(imported) > 15


def members(trees):
    """Returns the names of the attributes and methods of every class in these modules."""
    bodies = [node.body for tree in trees for node in tree.body if isinstance(node, ast.ClassDef)]
    return {
        x for body in bodies for x in survey.defined_names(body) | survey.instance_attributes(body)
    }


@pytest.fixture(scope="module")
def unlisted(sources):
    """Returns a function that finds a module's uses of vLLM's attributes that no seam lists."""
    releases = [tuple(map(int, each.split("."))) for each in versions.TESTED.split()]
    known = set(" ".join(NOT_VLLMS.values()).split())
    for seam in [*dynamo_install.SEAMS, *(x for each in releases for x in versions.seams(each))]:
        known |= {seam.cls, *map(method_of, seam.wraps)}
        known |= set(re.findall(r"\w+", f"{seam.uses} {seam.mentions}"))
    # An attribute of one of our classes needs no seam, unless vLLM has one of the same name.
    package, modules = Path(vllm.__file__).parent, {seam.module for seam in SEAMS}
    theirs = members(ast.parse(survey.source_of(package, module)) for module in modules)
    known |= members(sources.values()) - theirs
    builtin_methods = {name for kind in (str, bytes, list, dict, set) for name in dir(kind)}
    functions = {
        name for tree in using_vllm(sources).values() for name in vllm_uses.untyped_functions(tree)
    }

    def find(tree):
        return {
            name: line
            for name, line, is_called in vllm_uses.attributes(tree, functions)
            if name not in known
            and not name.startswith(("__", "_logits"))
            and not (is_called and name in builtin_methods)
        }

    return find


def using_vllm(sources):
    """Returns the plugin's files, and any other that imports vLLM or has an `llm`."""
    return {
        file: tree
        for file, tree in sources.items()
        if file.parts[0] == "plugin"
        or any(vllm_uses.imports(tree))
        or re.search(r"'(_?llm|llm_engine)'", ast.dump(tree))
    }


def test_all_that_is_read_is_listed(sources, unlisted):
    """Each name that this finds belongs in `plugin/compat/seams.py`, or else in `NOT_VLLMS`.

    Only names are compared, so a name that is listed for one class of vLLM passes for all.
    """
    found = [
        f"{file}:{line} {name}"
        for file, tree in using_vllm(sources).items()
        for name, line in unlisted(tree).items()
    ]
    assert not found, "\n".join(found)


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("def f(runner: Any): return runner.model_config.seed", {"seed"}),  # like torch.seed
        ("def f(batch: Any):\n  for x in batch.positions: x.dim, x.count", {"dim", "count"}),
        ("def f(x: Any): return getattr(x, 'mean', None), x._private", {"mean", "_private"}),
        ("class A:\n  def f(self, x: Any): self.x = x\n  def g(self): self.x.sum()", {"sum"}),
        ("from vllm import LLM\nLLM('m').llm_engine.sleep()", {"sleep"}),
        ("def f(x: torch.Tensor, runner: Any): return x.size(), x.mean(), runner.device", set()),
    ],
)
def test_an_unlisted_attribute_is_found_even_if_torch_or_numpy_has_its_name(
    unlisted, source, names
):
    assert set(unlisted(ast.parse(source))) == names
