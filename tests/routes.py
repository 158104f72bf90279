"""Runs a test on every route: on CUDA where there is one, else on the CPU, with Triton's interpreter.

    @every_route
    def test_something(route):
        hidden = torch.randn(4, 8, device=DEVICE)
        logits = grpo_ops.defer_logits(hidden, weight, options=grpo_ops.KernelOptions(route=route))

The Triton routes take fp32, bf16 and fp16. The interpreter needs about 0.1 s for each 128 x 256 logits.
"""

import importlib.util

import pytest
import torch

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")

needs_triton = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="Triton is not installed")
TRITON_ROUTES = [pytest.param(name, marks=needs_triton) for name in ("triton_rows", "triton_gemm")]
ROUTES = ["torch", *TRITON_ROUTES]

every_route = pytest.mark.parametrize("route", ROUTES)
every_triton_route = pytest.mark.parametrize("route", TRITON_ROUTES)
