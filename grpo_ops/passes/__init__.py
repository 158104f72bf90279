"""The FX pass.

`rules` translate the many ways to spell an operation into a few `steps`, for recorded logits and for Dynamo's graphs
alike. `graph` puts a consumer's steps into an FX graph, and `rewrite` turns that into a call of an op: `terms` moves
row selections onto the hidden states, and `tail` folds what remains into the op's arguments.
"""
