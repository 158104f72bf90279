"""The kernels of `grpo_ops::tree_attention`: causal attention in which rows share the tokens of their common prefixes.

`segments.py` defines the problem, so start there. `cuda.py` solves it with FlashAttention and `blockwise.py` with SDPA,
and `kernel_choice.py` picks a kernel and checks it.
"""
