"""The drop-in on another release of TRL."""

import importlib
import sys

import pytest


def test_the_drop_in_trains_like_1_17(releases, checkpoint, tmp_path, monkeypatch):
    releases.add("trl==1.17", "trl")
    for name in ("grpo_ops.integrations.trl", "tests.integrations.runs"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    with pytest.warns(UserWarning, match="TRL 1.17.1 is installed"):
        importlib.import_module("tests.integrations.runs").assert_trains_like_trl(checkpoint(), tmp_path, beta=0.1)
