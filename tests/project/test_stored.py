"""What release 82edf98 pickled still loads, whole. stored/write.py made the files."""

import io
import pickle
import pickletools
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


def test_a_compiled_model_and_its_settings():
    model = torch.load(FOLDER / "format_1.pt", weights_only=False)
    with torch.serialization.safe_globals([KernelOptions, LossConfig, LossOutput]):
        stored = torch.load(FOLDER / "format_1_settings.pt")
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


def test_new_pickles_name_only_the_paths_that_stay():
    released = our_names_in(FOLDER / "format_1.pt") | our_names_in(FOLDER / "format_1_settings.pt")
    model, file = grpo_ops.compile(TinyLM()), io.BytesIO()
    torch.save([model, CONFIG, OPTIONS, LossOutput(*[None] * 5)], file)
    assert our_names_in(file) == released | {"grpo_ops.compilation.overrides rebuild"}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["format_1.pt", "format_1_settings.pt"])
def test_a_pickle_loads_before_the_package_is_imported(name):
    code = "import sys, torch; print(type(torch.load(sys.argv[1], weights_only=False)).__name__)"
    printed = subprocess.check_output([sys.executable, "-c", code, FOLDER / name], cwd=FOLDER.parents[2], text=True)
    assert printed.strip() in ("TinyLM", "dict")


RELEASED = {
    "compilation.compile": "compile uncompile",
    "compilation.explain": "explain",
    "deferred.defer": "defer_logits",
    "logprobs": "selective_log_softmax",
    "loss": "grpo_loss loss_from_logprobs",
    "tracing": "profile",
    "trainer.forward": "completion_forward",
    "trainer.generation": "generation_mode",
}


@pytest.mark.parametrize(("module", "name"), [(key, name) for key, names in RELEASED.items() for name in names.split()])
def test_a_public_function_keeps_its_path(module, name):
    """A module may hold one as an attribute, or within a `partial`."""
    function, stream = getattr(grpo_ops, name), f"cgrpo_ops.{module}\n{name}\n".encode()
    assert pickle.loads(stream + b".") is function
    assert pickle.dumps(function, protocol=0).startswith(stream)
