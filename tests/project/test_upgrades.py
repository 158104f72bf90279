"""A torch that has lost a private name costs only the feature that needs it, and says so."""

import subprocess
import sys

import pytest

# Only the library's view of torch is changed: torch itself needs its own names.
WITHOUT_PRIVATE_NAMES = """
import builtins, types, warnings
import pytest, torch

hidden_names = lambda name: name.startswith("_") and not name.startswith("__")

class View:
    def __init__(self, module):
        self.module = module

    def __getattr__(self, name):
        if hidden_names(name):
            raise AttributeError(name)
        found = getattr(self.module, name)
        return View(found) if isinstance(found, types.ModuleType) else found

def importing(name, scope=None, *rest, original=builtins.__import__, **keywords):
    module = original(name, scope, *rest, **keywords)
    is_ours = (scope or {}).get("__name__") in ("grpo_ops._torch_internals", "grpo_ops._patches")
    return View(module) if name == "torch" and is_ours else module

builtins.__import__ = importing
import grpo_ops

hidden, weight, tokens = torch.randn(3, 4, requires_grad=True), torch.randn(9, 4, requires_grad=True), torch.arange(3)
logits = hidden @ weight.T
with pytest.warns(RuntimeWarning, match="lacks a private name for FlopCounterMode"):
    found = grpo_ops.selective_log_softmax(logits, tokens)
torch.testing.assert_close(found, logits.log_softmax(-1)[tokens, tokens])
with pytest.raises(RuntimeError, match="lacks a private name for deferred logits"):
    grpo_ops.defer_logits(hidden, weight)

warnings.simplefilter("ignore")
needed_to_defer = "_C", "_ops"
hidden_names = lambda name, all=hidden_names: all(name) and name not in (*needed_to_defer, "_is_alias_of")
out = grpo_ops.grpo_loss(grpo_ops.defer_logits(hidden[None], weight), tokens[None], torch.ones(1))
expected = -logits.log_softmax(-1)[tokens, tokens].mean()
torch.testing.assert_close(*(torch.autograd.grad(loss, weight) for loss in (out.loss, expected)))
with torch.autocast("cpu"), pytest.raises(RuntimeError, match="private name for deferred logits under autocast"):
    grpo_ops.defer_logits(hidden, weight).exp()
"""


@pytest.mark.slow
def test_without_torch_s_private_names():
    result = subprocess.run([sys.executable, "-c", WITHOUT_PRIVATE_NAMES], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
