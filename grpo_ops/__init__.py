"""The GRPO loss and selective log-softmax as PyTorch custom ops that never build the logits."""

from grpo_ops._stored import register_old_paths as _register_old_paths
from grpo_ops.api.grpo import grpo_loss, loss_from_logprobs
from grpo_ops.api.logprobs import selective_log_softmax
from grpo_ops.api.profiler import profile
from grpo_ops.api.row_losses import divergence, map_rows
from grpo_ops.kernels.options import KernelOptions
from grpo_ops.logits.defer import defer_logits
from grpo_ops.logits.tensor import DeferredLogits
from grpo_ops.loss import LossOutput
from grpo_ops.losses.config import LossConfig
from grpo_ops.model.compile import compile, uncompile
from grpo_ops.model.explanation import explain
from grpo_ops.step.forward import completion_forward
from grpo_ops.step.generation import generation_mode
from grpo_ops.step.rollouts import Rollouts

__all__ = [
    "DeferredLogits",
    "KernelOptions",
    "LossConfig",
    "LossOutput",
    "Rollouts",
    "compile",
    "completion_forward",
    "defer_logits",
    "divergence",
    "explain",
    "generation_mode",
    "grpo_loss",
    "loss_from_logprobs",
    "map_rows",
    "profile",
    "selective_log_softmax",
    "uncompile",
]

_register_old_paths()
