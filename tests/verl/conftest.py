import pytest

from tests.offline import save_checkpoint


@pytest.fixture(scope="session")
def path(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("llama"), tie_word_embeddings=True)
