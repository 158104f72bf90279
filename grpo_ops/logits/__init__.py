"""Deferred logits: a tensor that looks like a model's logits, but holds the hidden states and the head instead.

Logits are `[B, T, V]`, often the largest tensor of a training step, and a loss needs only a few numbers from each row.
A `DeferredLogits` has their shape, dtype and device, and no values. It sees every torch function that is called on it,
and does one of three things:

    logits = grpo_ops.defer_logits(hidden, weight)
    logprobs = (logits[:, :-1] / 0.7).log_softmax(-1)  # recorded: the result is a DeferredLogits too
    logprobs.gather(-1, tokens[..., None])             # computed, a tile at a time: the result is an ordinary tensor
    logits.sort(0)                                     # materialised: the logits are built in full, with a warning

A call is recorded if it is a view, or if each row of its result depends on that row alone. It is computed if it reduces
each row to a few numbers, which makes it a *consumer*: the recorded steps become an FX graph, which a pass rewrites
into one of the ops in `grpo_ops/ops/`. Any other call runs on the real logits, so the result is always the true one.

On its way to the kernels, the same tensor is described in these forms:

    DeferredLogits    what the user holds
    Logits            its shape, its views and its `Expression`, a tree of the recorded steps and their real operands
    fx.Graph          that tree without the operands, so that one pass serves every batch
    Term              a node of that graph within the pass, with row selections moved onto the hidden states
    HeadArgs          the op's arguments: hidden states, weight, scale and softcap. The pass builds them as a `Folded`.
    Head              the kernels' view of the weight, which they cut into tiles

To follow one call, read these in order:

    defer.py          `defer_logits`, which makes a `DeferredLogits`
    tensor.py         `DeferredLogits.__torch_function__`, which chooses among the three
    rules/            For each torch function, how to record or compute it
    recorder.py       What the rules work on, `Logits`, and with, `Recorder`
    eager.py          The recorder for eager code, which runs a consumer at once
    passes/           The FX pass, which turns recorded steps into ops
    materialise.py    Builds the logits when no rule applies; reporting.py tells the user

These make it behave as an ordinary tensor does:

    state.py          Its fields, and what it shares with its views
    autograd.py       Its node in the autograd graph, which DDP and FSDP look for
    root.py           The head's operands, and the error if they change before the logits are used
    shared_sweeps.py  One pass over the vocabulary for several consumers
    taken.py          A value from `gather` or `max` compares equal to the logit that it came from
    saving.py         Activation checkpointing and offloading
    calls.py          Calls that need no values, such as `size` and `zeros_like`, and autocast
    jagged.py         `torch.nested.narrow`

Under `torch.compile` there is no tensor subclass. backend.py applies the same rules to the nodes of Dynamo's graph,
with the recorder in dynamo.py.
"""
