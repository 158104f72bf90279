"""Logits that hold hidden states and the head, and record what is done to them."""
