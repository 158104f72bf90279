"""Makes a model's head return deferred logits, without changing the model's class or code.

A call of a compiled model goes through these files in order:

    compile.py        `compile` and `uncompile` put the overrides on a model, and take them off
    overrides.py      its new `forward` starts the interception and, if asked, prefix sharing
    interception.py   finds the head, and takes over its call
    capture.py        catches the vocabulary GEMM within that call, and returns deferred logits

`replay.py` serves quantised heads, `adapters.py` serves other libraries' kernels on logits, and `explanation.py` has
`explain`.
"""
