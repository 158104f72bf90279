"""What a trainer needs around the loss: the forward pass over completions, and the switch to generation."""
