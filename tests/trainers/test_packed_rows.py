"""Each trainer's own packing, under `compile(share_prefixes=True)`: its numbers, from the distinct tokens alone."""

import functools

import pytest
import torch

import grpo_ops
from grpo_ops.sharing.running import listening
from tests.observe import products
from tests.oracles import relative_error
from tests.routes import DEVICE
from tests.sharing.groups import build
from tests.support import gradients_of
from tests.trainers import steps

IDS = torch.tensor([[*range(10, 40), *[50 + row] * 6] for row in range(4)]).to(DEVICE)
# With the number of distinct tokens. `steps.attention_mask` drops the last of every second row.
PACKING = {
    "verl": (functools.partial(steps.verl, packed=True, flash=True), 52),
    "verl with pad_to_length": (functools.partial(steps.verl, packed=True, flash=True, padding=5), 57),
    "OpenRLHF": (functools.partial(steps.openrlhf, packed=True), 52),
    "SkyRL": (functools.partial(steps.skyrl, packed=True), 52),
    "ms-swift": (functools.partial(steps.ms_swift, padding_free=True), 54),
}


@pytest.mark.filterwarnings("error:grpo_ops")
@pytest.mark.parametrize("name", PACKING)
def test_packed_rows(releases, name):
    make, distinct = PACKING[name]
    step, model = make(releases), build("llama", use_cache=False)[0].to(DEVICE)  # OpenRLHF and SkyRL set that

    def outcome():
        logprobs, entropy = step(model, IDS)
        return logprobs.cpu(), entropy.cpu(), gradients_of(model, (logprobs + 0.3 * entropy).cpu())

    with torch.compiler.set_stance("force_eager"):
        expected = outcome()
    grpo_ops.compile(model, strict=True, share_prefixes=True)
    with listening() as outcomes:
        assert all(error < 1e-5 for error in map(relative_error, outcome(), expected))
    assert [(each.form, each.distinct) for each in outcomes] == [("packed", distinct)]


@pytest.mark.parametrize("name", PACKING)
def test_a_group_costs_its_distinct_tokens(releases, name):
    """The head is 28% of this model."""
    step, model = PACKING[name][0](releases), build("llama", use_cache=False, num_hidden_layers=1)[0].to(DEVICE)
    ids = torch.tensor([[*range(10, 170), *[10 + row] * 16] for row in range(8)]).to(DEVICE)
    ideal = products(lambda: model(ids.new_ones(1, 160 + 8 * 16)).logits.sum().backward())
    grpo_ops.compile(model, strict=True, share_prefixes=True)
    with torch.compiler.set_stance("force_eager"):
        assert 0 < products(lambda: step(model, ids)[0].sum().backward()) <= 1.3 * ideal
