"""One model for each kind of head, and its graphs as text and as a picture."""

import hashlib
import html

import peft
import torch

import grpo_ops
from grpo_ops.model.explanation import describe_argument, describe_target
from tests import tiny_models
from tests.support import PlainLM, four_bit_head


def _adapted(**settings):
    model, inputs = tiny_models.build("llama")
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["lm_head"], **settings)), inputs


def _ban_columns(logits):
    logits[:, :, [3, 4, 5]] = torch.finfo(logits.dtype).min
    return logits


def _plain(**parts):
    return PlainLM(**parts), {"input_ids": torch.zeros((2, 9), dtype=torch.long)}


HEADS = {
    "plain": lambda: tiny_models.build("llama"),
    "bias": lambda: tiny_models.build("phi"),
    "softcap": lambda: tiny_models.build("gemma2"),
    "multiplied": lambda: tiny_models.build("cohere"),
    "divided": lambda: tiny_models.build("granite"),
    "vocabulary_slice": lambda: tiny_models.build("inkling_text"),
    "scale_per_token_id": lambda: tiny_models.build("dory"),
    "banned_columns": lambda: _plain(tail=_ban_columns),
    "lora": _adapted,
    "dora": lambda: _adapted(use_dora=True),
    "packed": lambda: _plain(head=four_bit_head(32, 101)),
}


def report(name):
    model, inputs = HEADS[name]()
    return grpo_ops.explain(model, **inputs)


def dot_source(explanation):
    lines = ["digraph {", 'graph [fontname="Helvetica"]; node [fontname="Helvetica", fontsize=11];']
    for side, graph in (("before", explanation._before), ("after", explanation._after.run.graph)):
        lines.append(f'subgraph cluster_{side} {{ label="{side.capitalize()} the pass"; color=gray;')
        for node in graph.nodes:
            if node.op == "placeholder" and node.users:
                lines.append(f'{side}_{node.name} [label="{node.name}", shape=plain];')
            elif node.op == "call_function":
                numbers = [describe_argument(arg) for arg in node.args if isinstance(arg, (float, tuple, slice))]
                label = html.escape(describe_target(node)) + (
                    f"<br/>{html.escape(', '.join(numbers))}" if numbers else ""
                )
                colour = "#f8d7d3" if side == "before" else "#d5ead8"
                lines.append(f'{side}_{node.name} [label=<{label}>, shape=box, style=filled, fillcolor="{colour}"];')
                lines += [f"{side}_{source.name} -> {side}_{node.name};" for source in node.all_input_nodes]
        lines.append("}")
    return "\n".join([*lines, "}"])


def stamp(explanation):
    """Layouts differ between Graphviz versions, so a picture is current if it was drawn from the current source."""
    return f"<!-- drawn from {hashlib.sha256(dot_source(explanation).encode()).hexdigest()[:16]} -->"
