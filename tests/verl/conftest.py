import pytest
import torch

from tests.offline import tokenizer
from tests.tiny_models import build


@pytest.fixture(scope="session")
def path(tmp_path_factory):
    model, _ = build("llama", tie_word_embeddings=True)
    torch.nn.init.normal_(model.model.norm.weight, std=8)  # logits that are neither uniform nor sure of the last token
    folder = tmp_path_factory.mktemp("llama")
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)
