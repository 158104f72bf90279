"""The GRPO family of objectives on `[B, T]` log-probs, and the divergences for distillation.

Each objective is written as a value and a closed-form derivative, without autograd. The one-pass loss needs that: it
asks for a chunk's derivatives in the middle of its sweep, inside an op, while the chunk's probabilities still exist.

`config.py` and `batch.py` hold the inputs, `formulas.py` has each token's terms, `evaluation.py` weights and sums them,
and `metrics.py` computes what a trainer logs. `divergences.py` stands apart, and works on whole rows of logits.
"""
