"""The FX pass, which turns what was done to deferred logits into a call that never materialises them.

    linear(hidden, weight)[:, :-1].div(0.7).log_softmax(-1).gather(-1, tokens[..., None])
    ->  linear_statistics(hidden[:, :-1], weight, scale=1 / 0.7, tokens=tokens)

`logits.rules` records the many spellings of an operation as a few `steps`, and `graph` puts those into an FX graph.
`rewrite` runs the pass on it: `terms` moves row selections onto the hidden states, `fold` turns the steps after the
head into arguments, and `consumers` picks the op. Where there is none, `chunked` runs the steps a few rows at a time.
"""
