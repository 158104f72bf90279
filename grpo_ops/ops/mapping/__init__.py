"""Runs any function of whole rows of logits, without ever holding all of the rows.

The other ops reduce each tile of logits as soon as it is computed, which works only for a softmax's sums. A KL
divergence or a user's own loss needs whole rows. So here each head's GEMM runs on a large chunk of rows, and the
function runs on blocks of a few rows, whose temporaries stay small:

    for chunk in chunks:
        products = hidden[chunk] @ weight.T  # [a few hundred rows or more, V]
        for block in blocks_of(products):
            results.append(body(block))

`definition` describes such a row map, `run` puts it under autograd, and `engine` has the loops. `operands` holds the
inputs and their gradients, `fusion` compiles the body on a GPU, and `user_code` checks a user's function.
"""
