"""The loop of loop.py with a loss of your own. It is ordinary PyTorch on `[B, T]` values, and builds no logits.

Run it with `python examples/custom_loss.py [--model NAME] [--steps N]`.
"""

from loop import parse_arguments, train

import grpo_ops


def reinforce(logits, tokens, advantages, loss_mask, ref_logprobs):
    """REINFORCE with a squared penalty for leaving the reference, and a hinge that keeps the entropy above 0.5."""
    logprobs, entropy = grpo_ops.selective_log_softmax(logits, tokens, mask=loss_mask, return_entropy=True)
    per_token = -advantages[:, None] * logprobs + 0.005 * (logprobs - ref_logprobs) ** 2 + 0.01 * (0.5 - entropy).relu()
    return per_token[loss_mask].mean()


if __name__ == "__main__":
    model = train(*parse_arguments(), loss_function=reinforce)
