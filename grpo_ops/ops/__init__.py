"""The `grpo_ops::` custom ops. Importing this package registers them.

`front` holds the ops to call. They can see grad mode and autocast, and hand that on as arguments to the opaque ops in
the other files, each of which has a fake implementation and an autograd formula.
"""

from grpo_ops.ops import checks, front

__all__ = ["checks", "front"]
