"""The slow imports, done once for all ranks. Nothing here may start CUDA, which does not survive a fork."""

import gc
import importlib
import os

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

import torch

for _name in ["torch._dynamo", "torch.distributed.tensor.parallel", "tests.distributed.training"]:
    importlib.import_module(_name)
if torch.cuda.device_count() == 0:
    import deepspeed  # noqa: F401

    import grpo_ops
    from tests.distributed import training

    torch.set_num_threads(1)
    _model = grpo_ops.compile(training.build(lora=["q_proj"]))  # a first step imports much more
    training.Trainer(_model, 0, 1).train(training.batch_of(0))
gc.freeze()  # a collection in a rank would otherwise copy every page
