"""Computes log-probs, entropies and their gradients from hidden states and the head, without storing the logits.

The logits `hidden @ weight.T` are `[N, V]`, for N tokens and a vocabulary of V: 10 GB in fp32 for 16,384 tokens and
152,000 ids. A log-prob needs only two numbers from its row, the target's logit and the logsumexp. The first is one dot
product. The second can be summed a few columns at a time, which is the online softmax of flash attention:

    shift, total = torch.full((N,), -torch.inf), torch.zeros(N)
    for columns in weight.split(2048):
        tile = hidden @ columns.T  # [N, 2048]: the only logits that exist at any time
        raised = torch.maximum(shift, tile.amax(1))  # the running maximum keeps exp in range
        total = total * (shift - raised).exp() + (tile - raised[:, None]).exp().sum(1)
        shift = raised
    logprobs = (hidden * weight[tokens]).sum(1) - (shift + total.log())

The real loop also cuts up the rows, sums a second series for the entropy, and takes gradients. These are its terms:

    row         one token's hidden state or logits; a column is one id of the vocabulary
    chunk       the rows that go through the vocabulary together; shapes call their number n
    tile        the logits of one chunk at a range of columns
    sweep       one pass over the vocabulary, a tile at a time
    products    a GEMM's results, before the head's scale and softcap make logits of them
    route       the code that computes and reduces one tile: plain PyTorch, or one of two Triton kernels
    workspace   the buffers that all tiles of a call reuse; `KernelOptions.workspace_bytes` bounds them

Start at `driver.py`. The files do these jobs:

    driver.py                           the loops over chunks and tiles, for the forward and backward passes
    plan.py, workspace.py, options.py   choose the sizes of chunks and tiles, and hold their memory
    head.py                             describes the head and the rows
    statistics.py                       turns each row's sums into log-probs, entropies and their derivatives
    gradients.py, gemms.py              multiply a tile into the gradients of the hidden states and the head
    route.py, torch_route.py, triton/   the interface of a route, and the three routes
    choice.py, first_use.py, race.py    pick a route: check that each is right, and time those that are
    dense.py                            computes the same results from ordinary logits
    whole_rows.py                       multiplies whole rows for `map_rows`, and single columns for `gather`
    attention/                          attention over shared prefixes, which has nothing to do with the head
"""
