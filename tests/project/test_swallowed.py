"""The guard that every test runs under."""

import pytest
import torch

from grpo_ops.logits.eager import EagerRecorder
from tests import swallowed


def attempt(tensor):
    try:
        return tensor[[3]]
    except IndexError:
        return None


def test_only_an_error_on_real_data_that_goes_no_further_counts(monkeypatch):
    monkeypatch.setattr(swallowed, "errors", [])
    swallowed.watched(attempt)(torch.ones(1, device="meta"))
    with pytest.raises(IndexError):
        swallowed.watched(lambda: torch.ones(1)[[3]])()
    assert swallowed.errors == []
    swallowed.watched(attempt)(torch.ones(1))
    assert ["attempt caught IndexError" in error for error in swallowed.errors] == [True]
    swallowed.errors.clear()


def test_the_library_s_handlers_are_watched():
    catchers = list(swallowed.catchers())
    assert (EagerRecorder, "example") in catchers
    assert all(vars(owner)[name].__code__.co_filename == swallowed.__file__ for owner, name in catchers)
