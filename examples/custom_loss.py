"""The loop of loop.py with a loss of your own. It is ordinary PyTorch on `[B, T]` values, and builds no logits.

Run it with `python examples/custom_loss.py [--model NAME] [--steps N]`.
"""

from loop import parse_arguments, train

import grpo_ops


def reinforce(model, rollouts, advantages, loss_mask, ref_logprobs):
    """REINFORCE with a squared penalty for leaving the reference, and a hinge that keeps the entropy above 0.5."""
    num_tokens = loss_mask.sum()  # of the whole step, since `loss` may get only some of its rows

    def loss(logits, tokens, mask, advantages, ref_logprobs):
        logprobs, entropy = grpo_ops.selective_log_softmax(logits, tokens, mask=mask, return_entropy=True)
        penalties = 0.005 * (logprobs - ref_logprobs) ** 2 + 0.01 * (0.5 - entropy).relu()
        return (penalties - advantages[:, None] * logprobs)[mask].sum() / num_tokens

    rollouts.loss_backward(model, loss, advantages, ref_logprobs)


if __name__ == "__main__":
    model = train(*parse_arguments(), add_gradient=reinforce)
