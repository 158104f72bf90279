"""Runs each prefix that the rows of a batch share once, and no padding.

The completions of a GRPO group follow one prompt, and an ordinary batch runs that prompt once for each of them. In a
causal model, a token's hidden state depends only on the tokens up to it, so the copies give equal results and one is
enough. These three rows fill 15 places, but have only 7 distinct tokens:

    rows            distinct tokens    5 6 7 1 2 3 4
    5 6 7 1 2       their positions    0 1 2 3 4 4 3
    5 6 7 1 3
    5 6 7 4 pad

Sharing happens inside the model's trunk, the part from ids to last hidden states. The results are copied back to the
batch's shape, so the code around the trunk sees an ordinary batch, and autograd sums the copies' gradients.

Each call of the trunk takes the first of three forms that is safe:

- Packed. The trunk runs one row of the distinct tokens, and each token attends only to its own prefix. This needs a
  model whose tokens meet nowhere but in attention.
- Token-wise. The trunk runs the ordinary batch, but its linear layers and MLPs run only the distinct tokens. This
  serves recurrent and convolutional models, and batches with images.
- Plain. The model runs as it would without us.

A wrong form would give wrong gradients and no error, so three checks guard the choice:

- The boundary guards against code that we do not know. A user's hook may count tokens or keep a queue, which no
  comparison of outputs shows. By default, a trunk with such code runs plain and is never probed.
- The probe guards against models that a form does not fit, as when tokens also meet in a convolution, or there is
  dropout. It runs a few made-up tokens in each form, at the first call and whenever the model changes.
- The audit guards against faults that begin only in long rows, such as a sliding window that is lost. Now and then it
  runs real rows plainly too, and compares the results.

Start reading at `sharer.py`.

    sharer.py      takes over the call of the trunk, chooses its form, and warns
    call.py        sorts the call's inputs, and finds their tree
    tree.py        the distinct tokens of a batch, and the indices to and from them
    packed_rows.py the same for rows that hold several sequences
    forms.py       runs the trunk packed or token-wise
    attention.py   attention in the packed form
    carry.py       keeps a prefix's keys and values for later passes
    running.py     the pass that is under way, and the outcomes that `explain` reports
    trunk.py       finds the trunk, and lists its code and settings
    boundary.py    tells known code from custom code
    probe.py       the probe and its cached verdicts
    survey.py      watches the probe's runs for operations that combine tokens
    audit.py       the audit
    trial.py       undoes the side effects of the probe's and the audit's runs
"""
