"""Times the product's configurations, once for each device, dtype and shape of head.

`triton.autotune` would time whichever batch came first, and write to its buffers. The trial here is always the same,
and each candidate must first agree on it with the PyTorch sweep.
"""

import threading
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from grpo_ops.kernels import statistics
from grpo_ops.kernels.first_use import compare_results, normalised
from grpo_ops.kernels.head import Rows
from grpo_ops.kernels.products import Workspace
from grpo_ops.kernels.route import Block, Keep
from grpo_ops.kernels.torch_route import TorchRoute
from grpo_ops.kernels.triton import gemm, runtime
from grpo_ops.kernels.triton.configs import GemmConfig, candidates

_TRIAL_ROWS, _TRIAL_COLUMNS = 2048, 16384  # several waves of programs on the largest devices
_WORTH_TIMING = 2**22  # weights in a tile
_chosen: dict[tuple[Any, ...], GemmConfig] = {}
_lock = threading.Lock()


def config_for(block: Block) -> GemmConfig:
    """Never depends on the rows or on what is kept, so that every pass of a run rounds alike."""
    head, dtype = block.head, block.rows.hidden.dtype
    configs = candidates(runtime.target_of(head.device), dtype, softcap=head.softcap is not None)
    if len(configs) == 1 or not _should_time(block):
        return configs[0]
    sizes = tuple(weight.shape[1] for weight in head.weights)
    key = head.device, dtype, sizes, min(head.width, _TRIAL_COLUMNS), head.softcap is None
    with _lock:
        if key not in _chosen:
            _chosen[key] = _fastest(_trial_like(block), configs)
        return _chosen[key]


def _should_time(block: Block) -> bool:
    # Timings vary from run to run, and the last bits of the sums with the configuration.
    repeatable = torch.are_deterministic_algorithms_enabled()
    return not (runtime.INTERPRETED or repeatable) and block.head.weights[0].numel() >= _WORTH_TIMING


def _trial_like(block: Block) -> Block:
    head, device, dtype = block.head, block.head.device, block.rows.hidden.dtype
    generator = torch.Generator(device).manual_seed(0)
    width, size = min(head.width, _TRIAL_COLUMNS), block.rows.hidden.shape[1]

    def normal(*shape: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=dtype)

    weights = tuple(normal(width, weight.shape[1], dtype=dtype).div_(size**0.5) for weight in head.weights)
    bias = None if head.bias is None else normal(width, dtype=torch.float32)
    head = replace(head, weights=weights, bias=bias, scale=1.0, shard=None, start=0)
    hidden = normal(_TRIAL_ROWS, size, dtype=dtype)
    targets = torch.randint(width, (_TRIAL_ROWS,), generator=generator, device=device)
    target_logits = head.finish_(head.products_at(hidden, targets[:, None])[:, 0])
    row_scale = None if block.rows.row_scale is None else torch.ones_like(target_logits)
    return Block(Rows(hidden, targets, target_logits, row_scale), head, Workspace(device))


def _fastest(trial: Block, configs: list[GemmConfig]) -> GemmConfig:
    floor, out = statistics.empty_sums(trial.rows).shift, trial.rows.hidden.new_empty(trial.shape)
    some = torch.arange(0, len(floor), 17, device=floor.device)
    sample = replace(trial, rows=trial.rows[some])
    exact = floor.new_empty(sample.shape)
    expected = normalised(TorchRoute().sweep(sample, floor[some], Keep.PROBABILITIES, exact, True), exact)

    timings, failures = {}, []
    for config in configs:

        def run(config: GemmConfig = config) -> Any:
            return gemm.sweep(trial, floor, Keep.PROBABILITIES, out, config)

        try:
            out.fill_(torch.nan)
            compare_results(normalised(run(), out, some), expected, out.dtype)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            failures.append(f"{config}: {type(error).__name__}: {error}")
        else:
            timings[config] = _milliseconds(run, floor.device)
    report = f"failed on {floor.device}. Please report this with the output of `grpo-ops check`. {'; '.join(failures)}"
    if not timings:
        raise RuntimeError(f"Pass KernelOptions(route='triton_rows'): every configuration of 'triton_gemm' {report}")
    if failures:
        warnings.warn(f"Some configurations of 'triton_gemm' are left out: they {report}", RuntimeWarning, stacklevel=2)
    return min(timings, key=timings.__getitem__)


def _milliseconds(run: Callable[[], Any], device: torch.device) -> float:
    stream, events = torch.cuda.current_stream(device), [torch.cuda.Event(enable_timing=True) for _ in range(40)]
    for event in events:
        run()
        event.record(stream)
    events[-1].synchronize()
    return events[19].elapsed_time(events[-1]) / 20  # the first half lets the clocks settle
