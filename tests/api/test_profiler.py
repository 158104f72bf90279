import json

import pytest
import torch
from torch_tb_profiler import consts
from torch_tb_profiler.profiler.data import RunProfileData

import grpo_ops
from grpo_ops.api.profiler import BETWEEN_PHASES, Cost, adapt_for_tensorboard, costs_by_phase
from grpo_ops.cli.workload import Workload


def test_tensorboards_loader_finds_ops_phases_shapes_and_memory(tmp_path):
    inputs = Workload(16, 8, 300, head="trainable").make_inputs(torch.device("cpu"))
    with grpo_ops.profile(tmp_path / "new" / "run") as path:
        inputs.step(grpo_ops.KernelOptions(column_tile=128))()
        inputs.step(grpo_ops.KernelOptions(recompute=True))()

    assert list(path.parent.iterdir()) == [path]
    assert consts.WORKER_PATTERN.match(path.name)
    run = RunProfileData.parse("worker", None, str(path), str(tmp_path))
    calls = {op.name: op.calls for op in run.op_list_groupby_name}
    assert calls["grpo_ops::loss_sweep"] == calls["grpo_ops::sweep"] == calls["grpo_ops::sweep_backward"] == 1
    assert calls["grpo_ops/score"] == calls["grpo_ops/hidden_gradient"] == calls["grpo_ops/weight_gradient"] == 3 + 1
    assert calls["grpo_ops/coefficients"] == calls["grpo_ops/rescore"] == 1
    shapes = next(op.input_shape for op in run.op_list_groupby_name_input if op.name == "grpo_ops::loss_sweep")
    assert shapes.startswith("[[16, 8], [300, 8]")
    assert 300 * 8 * 4 in [record.bytes for record in run.memory_snapshot.memory_records]


def test_a_failing_block_still_leaves_its_trace(tmp_path):
    with pytest.raises(RuntimeError, match="cannot be multiplied"), grpo_ops.profile(tmp_path) as path:
        torch.mm(torch.ones(2, 3), torch.ones(2, 3))
    assert "aten::mm" in {event["name"] for event in json.loads(path.read_text())["traceEvents"]}


def test_nesting_is_refused_and_spares_the_outer_trace(tmp_path):
    with grpo_ops.profile(tmp_path) as path:
        with pytest.raises(RuntimeError, match="already running"), grpo_ops.profile(tmp_path):
            pass
        torch.ones(3).cumsum(0)
    assert list(tmp_path.iterdir()) == [path]
    assert "aten::cumsum" in path.read_text()


def event(category, name, start, duration, thread=1, **arguments):
    return {"ph": "X", "cat": category, "name": name, "pid": 1, "tid": thread, "ts": start, "dur": duration} | {
        "args": {"External id": 0, **arguments}
    }


def host_events():
    return [
        event("cpu_op", "aten::mm", 0, 50),  # the model's own
        event("cpu_op", "grpo_ops::linear_grpo_loss", 100, 1000),
        event("cpu_op", "grpo_ops::loss_sweep", 110, 900),
        event("user_annotation", "grpo_ops/score", 200, 300, **{"External id": 7}),
        event("user_annotation", "grpo_ops/weight_gradient", 600, 200),
        event("cpu_op", "aten::addmm", 650, 100),
        event("cpu_op", "aten::mm", 660, 80),
        event("cpu_op", "aten::mm", 250, 10, thread=2),
    ]


def in_microseconds(costs):
    return {name: Cost(round(cost.total * 1e6), round(cost.products * 1e6), cost.calls) for name, cost in costs.items()}


def test_breakdown_of_a_cpu_trace_counts_nested_events_once():
    events = host_events()
    adapt_for_tensorboard(events)
    expected = {"score": Cost(300, 0, 1), "weight_gradient": Cost(200, 100, 1), BETWEEN_PHASES: Cost(500, 0, 0)}
    assert in_microseconds(costs_by_phase(events)) == expected


def test_kernels_belong_to_the_phase_that_launched_them():
    events = host_events()
    launches = [(10, "sgemm", 1), (210, "gemm_kernel", 4000), (300, "merge_kernel", 30), (700, "sgemm", 2000)]
    for number, (start, kernel, duration) in enumerate([*launches, (900, "fill", 5)], 1):
        category = "cuda_driver" if kernel.endswith("_kernel") else "cuda_runtime"
        ids = {"correlation": number, "External id": 7 if 200 < start < 500 else 0}
        events.append(event(category, "launch", start, 2, **ids))
        events.append(event("kernel", kernel, 5000 * number, duration, thread=9, device=0, **ids))
    adapt_for_tensorboard(events)

    expected = {"score": Cost(4030, 4000, 1), "weight_gradient": Cost(2000, 2000, 1), BETWEEN_PHASES: Cost(5, 0, 0)}
    assert in_microseconds(costs_by_phase(events)) == expected
    run = RunProfileData.from_json("worker", None, {"traceEvents": events})
    assert next(op for op in run.op_list_groupby_name if op.name == "grpo_ops/score").device_duration == 4030


def test_the_table_of_any_step(tmp_path, capsys):
    hidden, weight = torch.randn(6, 8, requires_grad=True), torch.randn(300, 8, requires_grad=True)
    with grpo_ops.profile(tmp_path, table=True):
        logits = grpo_ops.defer_logits(hidden, weight)
        grpo_ops.divergence(logits, logits * 2).sum().backward()
    lines = {line[:18].strip(): line[18:].split() for line in capsys.readouterr().out.splitlines()}
    calls = {name: lines[name][0] for name in ("score", "row_function", "hidden_gradient", "weight_gradient")}
    assert calls == {"score": "2", "row_function": "1", "hidden_gradient": "1", "weight_gradient": "1"}
    assert float(lines["between phases"][1]) > 0
    assert lines["traced step"][-1] == "100%"
