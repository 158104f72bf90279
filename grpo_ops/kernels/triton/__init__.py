"""The two Triton routes. Importing any module here imports Triton, so `choice.py` does that only when it needs one.

`triton_routes.py` has their classes. `triton_rows` leaves the GEMM to BLAS and then runs `row_kernels.py`, while
`triton_gemm` does both in `fused_gemm.py`. They share the arithmetic in `epilogue.py`, and launch through `runtime.py`.
"""
