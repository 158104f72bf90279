"""What releases 82edf98 and 6a72102 pickled still loads, whole. stored/write.py made the files."""

import io
import pickle
import pickletools
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

import grpo_ops
from grpo_ops import KernelOptions, LossConfig, LossOutput
from tests.observe import cpu_work
from tests.project.stored.model import IDS, TinyLM

FOLDER = Path(__file__).with_name("stored")
CONFIG, OPTIONS = LossConfig(loss_type="grpo", epsilon_high=0.28), KernelOptions(route="torch", row_tile=2)
FORMATS = ["format_1", "format_2"]


@pytest.mark.parametrize("name", FORMATS)
def test_a_compiled_model_and_its_settings(name):
    model = torch.load(FOLDER / f"{name}.pt", weights_only=False)
    with torch.serialization.safe_globals([KernelOptions, LossConfig, LossOutput]):
        stored = torch.load(FOLDER / f"{name}_settings.pt")
    assert (stored["config"], stored["options"], type(stored["output"])) == (CONFIG, OPTIONS, LossOutput)

    with torch.no_grad():
        output = grpo_ops.grpo_loss(model(IDS), IDS, torch.tensor([1.0, -0.5]), config=stored["config"])
    torch.testing.assert_close(vars(output), vars(stored["output"]))
    with cpu_work() as work, torch.no_grad():
        model(IDS).logsumexp(-1)
    assert work.products == 3  # its row_tile
    with pytest.raises(RuntimeError, match="strict=True"):
        model(IDS).sort(0)

    plain = TinyLM()
    plain.load_state_dict(model.state_dict())
    assert torch.equal(model.generate(IDS), plain.generate(IDS))
    assert vars(grpo_ops.uncompile(model)).keys() == vars(plain).keys()


def our_names_in(file):
    with zipfile.ZipFile(file) as archive:
        stream = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
    return {text for code, text, _ in pickletools.genops(stream) if code.name == "GLOBAL" and "grpo_ops" in text}


def test_new_pickles_name_the_modules_that_define_things():
    model, file = grpo_ops.compile(TinyLM()), io.BytesIO()
    torch.save([model, CONFIG, OPTIONS, LossOutput(*[None] * 5)], file)
    paths = [each.split() for each in our_names_in(file)]
    assert {"State", "Override", "Reporter", "LossOutput"} <= {name for _, name in paths}
    for module, name in paths:
        source = Path(grpo_ops.__file__).parents[1] / f"{module.replace('.', '/')}.py"
        assert re.search(rf"^(class|def) {name}\b", source.read_text(), flags=re.MULTILINE)


@pytest.mark.parametrize("name", FORMATS)
def test_settings_and_results_keep_the_paths_that_allow_lists_know(name):
    file = io.BytesIO()
    torch.save([CONFIG, OPTIONS, LossOutput(*[None] * 5)], file)
    assert our_names_in(file) == our_names_in(FOLDER / f"{name}_settings.pt")


LOAD_FIRST = """
import sys, torch
from tests.project.stored.model import IDS

assert "grpo_ops" not in sys.modules
loaded = torch.load(sys.argv[1], weights_only=False)
print(*(type(each).__name__ for each in (loaded.values() if isinstance(loaded, dict) else [loaded(IDS)])))
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("suffix", "kinds"), [("", "DeferredLogits"), ("_settings", "LossConfig KernelOptions LossOutput")]
)
def test_a_pickle_loads_before_the_package_is_imported(name, suffix, kinds):
    command = [sys.executable, "-c", LOAD_FIRST, FOLDER / f"{name}{suffix}.pt"]
    assert subprocess.check_output(command, cwd=FOLDER.parents[2], text=True).strip() == kinds


RELEASED = {
    "api.row_losses": "divergence map_rows",
    "compilation.compile": "compile uncompile",
    "compilation.explain": "explain",
    "deferred.defer": "defer_logits",
    "deferred.tensor": "DeferredLogits",
    "logprobs": "selective_log_softmax",
    "loss": "grpo_loss loss_from_logprobs",
    "tracing": "profile",
    "trainer.forward": "completion_forward",
    "trainer.generation": "generation_mode",
}


@pytest.mark.parametrize(("module", "name"), [(key, name) for key, names in RELEASED.items() for name in names.split()])
def test_a_public_function_loads_from_its_released_path(module, name):
    """A module may hold one as an attribute, or within a `partial`."""
    function = getattr(grpo_ops, name)
    assert pickle.loads(f"cgrpo_ops.{module}\n{name}\n.".encode()) is function
    assert pickle.loads(pickle.dumps(function)) is function
