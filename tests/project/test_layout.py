"""Imports point one way, and private names of other libraries stay in known places."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import grpo_ops

PACKAGE = Path(grpo_ops.__file__).parent
FILES = sorted(PACKAGE.rglob("*.py"))
# A module may import from its own part, and from the parts on earlier lines.
LAYERS = [
    {"_torch_internals", "_settings", "_validation", "_nested", "_modes", "_measure", "_detours", "_stored"},
    {"_patches", "_heads"},
    {"distributed"},
    {"kernels", "loss", "losses"},
    {"ops"},
    {"logits"},
    {"api", "sharing"},
    {"model"},
    {"step"},
    {"__init__"},
    {"integrations", "cli"},
    {"__main__"},
]
LEVELS = {part: level for level, parts in enumerate(LAYERS) for part in parts}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way():
    upward = []
    for path in FILES:
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for name in imported(path):
            package, part = [*name.split("."), ""][:2]
            part = part if part in LEVELS else "__init__"
            if package == "grpo_ops" and part != own and LEVELS[part] >= LEVELS[own]:
                upward.append(f"{path.relative_to(PACKAGE)} imports {name}")
    assert upward == []


def test_no_modules_import_each_other():
    modules = {".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path for path in FILES}
    graph = {
        module: {name if name in modules else name.rpartition(".")[0] for name in imported(path)} & modules.keys()
        for module, path in modules.items()
    }
    assert "grpo_ops.ops.sweep" in graph["grpo_ops.ops.public"]
    graphlib.TopologicalSorter(graph).prepare()  # raises on a cycle


def nodes_of(path):
    return list(ast.walk(ast.parse(path.read_text())))


def test_private_names_of_other_libraries_are_in_known_places():
    """Any name with one leading underscore that the package does not define: as an attribute, a string or a module."""
    ours, used = {"_asdict", "_fields", "_replace", "_getframe", "_grpo_ops", "_as"}, {}
    for path in FILES:
        names = used[str(path.relative_to(PACKAGE))] = set()
        names.update(part for name in imported(path) if not name.startswith("grpo_ops") for part in name.split("."))
        for node in nodes_of(path):
            if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
                ours.add(node.name)
            elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
                ours.add(node.target.id)
            elif (
                isinstance(node, ast.Attribute)
                and isinstance(node.ctx, ast.Store)
                and ast.unparse(node.value) == "self"
            ):
                ours.add(node.attr)
            elif isinstance(node, ast.Attribute):
                names.add(node.attr)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                names.update(node.value.split())
    foreign = {
        file: {name for name in names - ours if re.fullmatch(r"_[a-zA-Z]\w*", name)} for file, names in used.items()
    }
    assert {"_schema", "_orig_mod"} <= foreign.pop("_torch_internals.py")
    assert "_CheckpointFrame" in foreign.pop("_patches.py")
    assert foreign.pop("distributed/deepspeed.py") == {"_hp_mapping", "_is_gradient_accumulation_boundary"}
    assert foreign.pop("sharing/attention.py") == {"_flash_attention_forward"}
    assert foreign.pop("integrations/verl_engine.py") == {"_autocast_dtype", "_qat_enabled"}
    del foreign["integrations/trl.py"], foreign["model/adapters.py"]
    assert {file: names for file, names in foreign.items() if names} == {}


def test_each_file_and_each_class_has_a_name_of_its_own():
    files = [path.name for path in FILES if path.name != "__init__.py"]
    classes = [node.name for path in FILES for node in nodes_of(path) if isinstance(node, ast.ClassDef)]
    assert [name for names in (files, classes) for name in names if names.count(name) > 1] == []


def test_only_the_schema_takes_an_op_s_arguments_by_position():
    anonymous = {
        path.name for path in PACKAGE.glob("ops/*.py") for node in nodes_of(path) if getattr(node, "vararg", None)
    }
    assert anonymous == {"schema.py"}


WITH_TORCH_ALONE = """
import sys
import torch

sys.modules.update(dict.fromkeys(["transformers", "peft", "trl", "accelerate"]))
import grpo_ops
from grpo_ops.cli import main

assert "triton" not in sys.modules and "torch._dynamo" not in sys.modules
hidden = torch.randn(2, 3, 8, requires_grad=True)
logits = grpo_ops.defer_logits(hidden, torch.randn(11, 8))
grpo_ops.grpo_loss(logits, torch.ones(2, 3, dtype=torch.long), torch.ones(2)).loss.backward()
assert hidden.grad.any()
assert main(["demo"]) == main(["explain", "any"]) == 1
"""


@pytest.mark.slow
def test_torch_alone_is_enough():
    result = subprocess.run([sys.executable, "-c", WITH_TORCH_ALONE], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert "transformers is missing: install the 'demo' extra" in result.stderr
    assert "transformers is missing: install the 'transformers' extra" in result.stderr


DOCUMENTS = [PACKAGE.parent / "README.md", *sorted((PACKAGE.parent / "docs").glob("*.md"))]


@pytest.mark.parametrize("path", DOCUMENTS, ids=lambda path: path.name)
def test_documents_run_and_their_links_lead_somewhere(path, tmp_path, monkeypatch):
    """A page's `python` blocks run in order. A block marked `py` is a fragment, and has only to parse."""
    monkeypatch.chdir(tmp_path)
    text, namespace = path.read_text(), {"__name__": "document"}
    for language, code in re.findall(r"^```(python|py)\n(.*?)^```", text, flags=re.DOTALL | re.MULTILINE):
        if language == "python" and path.name != "contributing.md":  # tests/logits/test_new_consumer.py runs that
            exec(compile(code, str(path), "exec"), namespace)
        else:
            ast.parse(code)
    prose = re.sub(r"^```.*?^```|`[^`]*`", "", text, flags=re.DOTALL | re.MULTILINE)
    links = [link for link in re.findall(r"\]\(([^)]+)\)", prose) if "://" not in link]
    assert [link for link in links if not leads_somewhere(path, link)] == []


def leads_somewhere(page, link):
    file, _, anchor = link.partition("#")
    target = page.parent / file if file else page
    if not (anchor and target.exists()):
        return target.exists()
    headings = re.findall(r"^#+ (.*)", target.read_text(), flags=re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_files_that_the_contributor_s_guide_names_exist():
    named = re.findall(r"`([\w/]+(?:\.py|/))`", (PACKAGE.parent / "docs" / "contributing.md").read_text())
    new = {"ops/logprob_ratio.py", "api/ratio.py"}  # of its example
    assert len(named) > 20
    missing = [name for name in named if not any((at / name).exists() for at in (PACKAGE, PACKAGE.parent))]
    assert set(missing) == new
