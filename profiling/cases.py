"""The speed benchmark's cases, by name."""

from dataclasses import replace

from grpo_ops.cli.workload import Workload

_KINDS = [(batch, head) for batch in ("dense", "rollout") for head in ("frozen", "trainable")]
_SWEEP = (128, 512, 2048, 10240)


def _family(prefix: str, base: Workload) -> dict[str, Workload]:
    cases = {f"{prefix}-{batch}-{head}": replace(base, batch=batch, head=head) for batch, head in _KINDS}
    return {**cases, f"{prefix}-no-grad": replace(base, head="no-grad")}


def _sweep(base: Workload) -> dict[str, Workload]:
    return {f"sweep-{tokens}": replace(base, tokens=tokens) for tokens in _SWEEP}


SUITES = {
    "cpu": {
        **_family("fp32", Workload(1024, 896, 151936)),
        "fp32-no-grad": Workload(1024, 896, 32768, head="no-grad"),
        # Without AMX or AVX512-BF16 the peers' bf16 products are so slow that only a small shape ends in time.
        **_family("bf16", Workload(256, 256, 2048, "bf16")),
        **_sweep(Workload(0, 256, 4096)),
    },
    "gpu": {
        **_family("bf16", Workload(8192, 4096, 131072, "bf16")),
        **_sweep(Workload(0, 4096, 131072, "bf16")),
        **_family("fp32", Workload(1024, 896, 151936)),
    },
    "tiny": _family("bf16", Workload(32, 32, 528, "bf16")),
}
