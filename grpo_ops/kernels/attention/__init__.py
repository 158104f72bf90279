"""The kernels of `grpo_ops::tree_attention`. Start at `segments.py`; `kernel_choice.py` picks and checks them."""
