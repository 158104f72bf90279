"""The stored models name this module and class, so they stay where they are."""

import torch
from torch import nn

IDS = torch.tensor([[1, 2, 3], [4, 5, 6]])


class TinyLM(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lm_head = nn.Embedding(11, 4), nn.Linear(4, 11)

    def forward(self, input_ids):
        return self.lm_head(self.embed(input_ids))

    def generate(self, input_ids):
        return self(input_ids)[:, -1].sort().indices
