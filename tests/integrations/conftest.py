import functools
import gc

import pytest

from tests.offline import save_checkpoint


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    """Trainers collect garbage several times a run, and would visit all that has been imported each time."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    @functools.cache
    def saved(model_type="llama", **config_overrides):
        return save_checkpoint(tmp_path_factory.mktemp("model"), model_type, **config_overrides)

    return saved
