import gc
import os
import tempfile

import pytest
import torch
from hypothesis import HealthCheck, settings

from grpo_ops.kernels import choice, dense
from grpo_ops.ops import public
from grpo_ops.ops.strategy import SweepStrategy, choose_strategy
from tests import swallowed

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it once, on import; see routes.py

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--trainers", help="the folder in which `make test-trainers` has installed other trainers")


def pytest_configure(config):
    # Inductor's cache does not notice an edited backward formula.
    cache = tempfile.TemporaryDirectory(prefix="grpo-ops-inductor-", ignore_cleanup_errors=True)
    config.add_cleanup(cache.cleanup)
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache.name
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    torch.set_num_threads(1)  # the tests are small, and run one process per core
    swallowed.install()


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    """Each full collection, such as trainers start several times a run, would visit all that has been imported."""
    gc.collect()  # frozen garbage would stay for good
    gc.freeze()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_kernel_s_error_is_swallowed():
    swallowed.errors.clear()
    yield
    assert swallowed.errors == [], "on a GPU, this would have ended the process"


@pytest.fixture(autouse=True)
def _small_batches_on_each_route_take_the_loss_in_one_pass(request, monkeypatch):
    """As large ones do. With fewer rows than H it would keep its logits, which the tests of log-probs cover."""

    def as_for_many_rows(head, **facts):
        chosen = choose_strategy(head, **facts)
        return SweepStrategy(is_one_pass=True) if facts.get("knows_loss") and chosen.kept_rows else chosen

    if {"path", "route"} & getattr(getattr(request.node, "callspec", None), "params", {}).keys():
        monkeypatch.setattr(public, "choose_strategy", as_for_many_rows)


@pytest.fixture(autouse=True)
def _dense_logits_on_their_path_s_kernel(request, monkeypatch):
    """Ordinary logits carry no options. A GPU gives them the Triton row kernel, which a CPU must be told to run."""
    path = getattr(request.node, "callspec", None) and request.node.callspec.params.get("path")
    if getattr(path, "dense_kernel", None):
        monkeypatch.setattr(
            dense, "choose_dense_route", lambda logits, _: choice.choose_dense_route(logits, path.dense_kernel)
        )
