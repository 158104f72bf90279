import json
import re

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import grpo_ops
from grpo_ops._measure import Timing
from grpo_ops.cli import main, tune

pytestmark = pytest.mark.slow

SMALL = ["--tokens=128", "--hidden=16", "--vocabulary=1500", "--rounds=1"]


def test_profile_reports_phases_work_and_skipped_rows(tmp_path, capsys):
    assert (
        main(["profile", *SMALL, "--head=trainable", "--batch=rollout", "--column-tile=512", f"--output={tmp_path}"])
        == 0
    )
    printed = capsys.readouterr().out
    for phase in ("score", "hidden_gradient", "weight_gradient"):
        assert re.search(rf"^{phase} +3 ", printed, re.MULTILINE)
    assert "1.250 products" in printed
    assert "64 of 128 masked; 16 more" in printed
    assert str(next(tmp_path.iterdir())) in printed


@pytest.mark.parametrize(("head", "products"), [("no-grad", 1), ("frozen", 2), ("trainable", 3)])
def test_profile_takes_the_shape_from_a_model(tmp_path, capsys, head, products):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=99, tie_word_embeddings=True, **sizes)).save_pretrained(tmp_path)
    assert main(["profile", f"--model={tmp_path}", "--tokens=32", f"--head={head}", f"--output={tmp_path}"]) == 0
    printed = capsys.readouterr().out
    assert "N=32, H=16, V=99" in printed
    assert f"{products}.000 products" in printed


def tuned(capsys, *flags):
    assert main(["tune", *SMALL, "--device=cpu", *flags]) == 0
    return eval(capsys.readouterr().out.splitlines()[-1].removeprefix("options = "), {"grpo_ops": grpo_ops})


def pretend(monkeypatch, seconds_of):
    monkeypatch.setattr(tune, "time_interleaved", lambda steps, *_, **__: {s: Timing((seconds_of(s),)) for s in steps})


def test_tune_prints_the_fastest_options_as_code(monkeypatch, capsys, tmp_path):
    pretend(monkeypatch, lambda source: 1 - 0.2 * ("column_tile=1024" in source) - 0.2 * ("row_tile=128" in source))
    options = tuned(capsys, f"--json={tmp_path / 'best.json'}")
    assert options == grpo_ops.KernelOptions(row_tile=128, column_tile=1024)
    assert grpo_ops.KernelOptions(**json.loads((tmp_path / "best.json").read_text())["options"]) == options


def test_tune_keeps_the_defaults_against_noise(monkeypatch, capsys):
    pretend(monkeypatch, lambda source: 1 - 0.01 * ("tile" in source))
    assert tuned(capsys) == grpo_ops.KernelOptions()


def test_tune_claims_no_gain_whose_runs_overlap_the_defaults(monkeypatch, capsys):
    def timings(steps, *_, rounds, **__):
        return {name: Timing((0.8 if "tile" in name else 1.0,) * rounds + (0.9,)) for name in steps}

    monkeypatch.setattr(tune, "time_interleaved", timings)
    assert tuned(capsys, "--rounds=2") == grpo_ops.KernelOptions()


def test_tune_takes_the_shape_from_a_config(monkeypatch, capsys, tmp_path):
    pretend(monkeypatch, lambda source: 1)
    LlamaConfig(vocab_size=99, hidden_size=32, num_hidden_layers=1).save_pretrained(tmp_path)
    assert main(["tune", "--tokens=32", f"--model={tmp_path}"]) == 0
    assert "N=32, H=32, V=99" in capsys.readouterr().out


def test_tune_recomputes_where_the_bound_holds_no_whole_row(monkeypatch, capsys):
    monkeypatch.setattr(tune, "_CPU_TILES", {"column_tile": (), "row_tile": ()})
    options = tuned(capsys, "--tokens=8", "--hidden=1", "--vocabulary=270000", "--head=trainable", "--workspace-mib=1")
    assert options.recompute
    assert options.workspace_bytes == 2**20


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["tune", "--tokens=100"], "multiple of 8"),
        (["tune", "--json={folder}/absent/best.json"], "folder does not exist"),
        (["profile", "--model={folder}"], "cannot load the model"),
        (["profile", *SMALL, "--output={folder}/file/traces"], "Not a directory"),
    ],
)
def test_bad_arguments_get_one_line(arguments, message, tmp_path, capsys):
    (tmp_path / "file").touch()
    assert main([argument.format(folder=tmp_path) for argument in arguments]) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]


def test_an_absent_device_is_refused(capsys):
    with pytest.raises(SystemExit):
        main(["tune", f"--device=cuda:{torch.cuda.device_count()}"])
    assert "not a device of this machine" in capsys.readouterr().err
