"""`KernelOptions`. It stays in this module, because `torch.load`'s allow-lists know a class by its path."""

from dataclasses import dataclass

from grpo_ops._settings import Settings

ROUTES = ("auto", "torch", "triton", "triton_gemm", "triton_rows")


@dataclass(frozen=True, kw_only=True)
class KernelOptions(Settings):
    """How to sweep the vocabulary. No option changes the result beyond rounding.

    Attributes:
        route: `"torch"` is the tiled PyTorch sweep, `"triton_gemm"` the Triton GEMM with a fused epilogue,
            `"triton_rows"` BLAS tiles with a Triton row kernel, and `"triton"` the faster of the two.
        row_tile: Most tokens scored at a time.
        column_tile: Most vocabulary entries scored at a time.
        workspace_bytes: Bound on the memory held for tiles of logits and probabilities: 320 MiB on a CPU, else 1 GiB.
            Cast weights come on top: see docs/gpu.md.
        recompute: Take a trainable head's gradient from a second sweep: one more GEMM, the least memory.
    """

    route: str = "auto"
    row_tile: int | None = None
    column_tile: int | None = None
    workspace_bytes: int | None = None
    recompute: bool = False

    def __post_init__(self) -> None:
        self._require_choice("route", ROUTES)
        self._require_type("recompute", bool)
        for name in ("row_tile", "column_tile", "workspace_bytes"):
            if getattr(self, name) is not None:
                self._require_type(name, int)
                self._require(name, getattr(self, name) > 0, "a positive integer or None")
        self._encode()


def check_options(options: KernelOptions | None, name: str = "options") -> None:
    if options is not None and not isinstance(options, KernelOptions):
        raise TypeError(f"{name} is a {type(options).__name__}; expected a KernelOptions or None")
