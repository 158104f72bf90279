import pytest

from tests.integrations.conftest import checkpoint  # noqa: F401
from tests.trainers.releases import Releases


@pytest.fixture
def releases(request):
    with Releases(request.config.getoption("--trainers")) as releases:
        yield releases


@pytest.fixture
def flash_attn(releases):
    return releases.add_flash_attention()
