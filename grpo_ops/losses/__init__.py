"""The GRPO objectives on `[B, T]` log-probs, each written once as a value and a derivative."""
