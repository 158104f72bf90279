"""`torch.compile(step, backend="grpo_ops")`: the pass over a whole step, and then Inductor."""

from typing import Any

import torch
from torch import fx

from grpo_ops import _torch_internals as internals
from grpo_ops._settings import encode
from grpo_ops.kernels.options import check_options
from grpo_ops.passes.walk import Walk


def backend(graph_module: fx.GraphModule, example_inputs: list[Any], **settings: Any) -> Any:
    """`options={"grpo_ops": KernelOptions(...)}` is for the ops. Any other options, or else `mode`, are Inductor's."""
    others = dict(settings.get("options") or {})
    options = others.pop("grpo_ops", None)
    check_options(options, 'options["grpo_ops"]')
    fuse_heads(graph_module, encode(options))
    return internals.inductor(settings.get("mode"), others)(graph_module, example_inputs)


def fuse_heads(graph_module: fx.GraphModule, options: str = "") -> None:
    """Any `linear` may be a head. `options` go to each op that has none of its own."""
    Walk(graph_module, torch.nn.functional.linear).run()
    for module in graph_module.modules():
        if isinstance(module, fx.GraphModule):
            for node in module.graph.nodes:
                if getattr(node.target, "namespace", None) == "grpo_ops":
                    for position, name in enumerate(internals.argument_names(node.target)[: len(node.args)]):
                        if name.endswith("options") and not node.args[position]:
                            node.update_arg(position, options)
            module.recompile()
