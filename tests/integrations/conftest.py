import functools

import pytest

from tests.offline import save_checkpoint


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    @functools.cache
    def saved(model_type="llama", **config_overrides):
        return save_checkpoint(tmp_path_factory.mktemp("model"), model_type, **config_overrides)

    return saved
