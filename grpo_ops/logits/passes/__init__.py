"""The FX pass.

`rules` translate the many ways to spell an operation into a few `steps`, which a `recorder` collects, from eager code
or from Dynamo's graph. `graph` puts a consumer's steps into an FX graph, and `rewrite` turns that into a call of an op:
`terms` moves row selections onto the hidden states, `fold` turns the tail into arguments, and `consumers` picks the op.
"""
