"""Importing grpo_ops patches nothing, and using it patches only what docs/patches.md lists."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

DOCUMENT = Path(__file__).parents[2] / "docs" / "patches.md"
# It looks for our code in all other modules, so it also finds a patch that nobody has listed.
PROGRAM = """
import importlib, importlib.util, json, pkgutil, sys, types
import torch, torch._dynamo, torch.utils.flop_counter, transformers

(FOLDER,) = importlib.util.find_spec("grpo_ops").submodule_search_locations

def is_ours(value):
    value = value.__func__ if type(value) in (staticmethod, classmethod) else value
    return type(value) is types.FunctionType and value.__code__.co_filename.startswith(FOLDER)

def patches():
    found = set()
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] not in ("grpo_ops", "__main__"):
            values = list(getattr(module, "__dict__", {}).items())
            found |= {f"{name}.{key}" for key, value in values if is_ours(value)}
            for kind in (value for _, value in values if issubclass(type(value), type)):
                found |= {f"{kind.__name__}.{key}" for key, value in vars(kind).items() if is_ours(value)}
    for when in ("pre", "post"):
        if any(map(is_ours, getattr(sys.modules["torch.optim.optimizer"], f"_global_optimizer_{when}_hooks").values())):
            found.add(f"register_optimizer_step_{when}_hook")
    if any(type(finder).__module__.startswith("grpo_ops") for finder in sys.meta_path):
        found.add("sys.meta_path")
    if any(map(is_ours, [*counter.flop_registry.values(), *torch.utils.flop_counter.flop_registry.values()])):
        found.add("FlopCounterMode")
    steps = sys.modules["grpo_ops.logits.passes.steps"]
    if torch._dynamo.trace_rules.is_callable_allowed(steps.linear):
        found.add("allow_in_graph")
    if torch.nn.functional.linear is not zero_linear:
        found.add("torch.nn.functional.linear")
    return sorted(found)

for name, function in [
    ("flash_attn.ops.triton.cross_entropy", "CrossEntropyLoss"),
    ("trl.kernels.logprob_entropy", "_LogProbEntropyFunction"),
    ("trl.kernels.chunked_logprob", "ChunkedLogProbFunction"),
]:
    try:
        module = importlib.import_module(name)
    except ImportError:
        module = sys.modules[name] = types.ModuleType(name)
    vars(module).setdefault(function, type(function, (torch.autograd.Function,), {}))

def zero_linear(*args):
    return torch._C._nn.linear(*args)

zero_linear.__module__, torch.nn.functional.linear = "deepspeed.runtime.zero.linear", zero_linear

with torch.utils.flop_counter.FlopCounterMode(display=False) as counter:
    import grpo_ops
    for each in pkgutil.walk_packages([FOLDER], "grpo_ops."):
        if not each.name.startswith(("grpo_ops.__main__", "grpo_ops.integrations.verl")):  # verl has its own tests
            importlib.import_module(each.name)
    after_import = patches()
    grpo_ops.selective_log_softmax(torch.randn(2, 5), torch.arange(2))

config = transformers.LlamaConfig(vocab_size=99, hidden_size=64, intermediate_size=64, num_hidden_layers=1)
model, tokens = transformers.LlamaForCausalLM(config), torch.randint(99, (2, 5))
grpo_ops.compile(model, share_prefixes=True)  # the stand-in for ZeRO's linear is custom code
grpo_ops.completion_forward(model, torch.arange(40).expand(2, -1), tokens)
torch.compile(lambda *pair: grpo_ops.defer_logits(*pair).logsumexp(-1), backend="eager")(torch.eye(3), torch.eye(3))
print(json.dumps([after_import, patches()]))
"""
LASTING = [
    "AttentionInterface.get_interface",
    "AttentionMaskInterface.__getitem__",
    "CheckpointFunction.forward",
    "ChunkedLogProbFunction.apply",
    "ConvertFrameAssert.__call__",
    "CrossEntropyLoss.apply",
    "FlopCounterMode",
    "_CheckpointFrame.__init__",
    "_LogProbEntropyFunction.apply",
    "allow_in_graph",
    "register_optimizer_step_post_hook",
    "register_optimizer_step_pre_hook",
    "sys.meta_path",
]


@pytest.mark.slow
def test_nothing_is_patched_on_import_and_each_later_patch_is_listed():
    result = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    after_import, after_use = json.loads(result.stdout.splitlines()[-1])
    assert after_import == []
    assert after_use == LASTING
    assert [name for name in after_use if f"`{name}`" not in DOCUMENT.read_text()] == []
