"""The `grpo_ops::` custom ops, in two layers.

The ops to call are in `public` and `divergence`. They are composite: they see grad mode and autocast, choose a
`strategy`, and pass that on as plain arguments. The ops beneath them are opaque to compilers, since their loops depend
on the data, and each has a formula for its shapes and one for its gradient. `schema` makes an op of either kind from
an annotated function.
"""
