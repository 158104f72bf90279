import contextlib
import copy

import pytest
import torch

import grpo_ops
from tests.tiny_models import build

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def state_of(model):
    names = ("training", "gradient_checkpointing", "_gradient_checkpointing_func")
    modules = [{name: vars(module)[name] for name in names if name in vars(module)} for module in model.modules()]
    return modules, model.config.to_dict(), model.generation_config.to_dict()


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("checkpointing", ["off", "on", "custom"])
@pytest.mark.parametrize("model_type", ["llama", "vlm:llava"])
def test_each_module_gets_its_state_back(model_type, checkpointing, fails):
    model = build(model_type)[0].train()
    model.config.get_text_config().use_cache = False
    layers = model.get_decoder().layers
    layers[0].mlp.eval()
    if checkpointing != "off":
        model.gradient_checkpointing_enable({"use_reentrant": True})
    if checkpointing == "custom":
        layers[0].gradient_checkpointing, layers[1].gradient_checkpointing = "offloaded", False
    before = state_of(model)

    with pytest.raises(KeyboardInterrupt) if fails else contextlib.nullcontext(), grpo_ops.generation_mode(model):
        with grpo_ops.generation_mode(model):
            pass
        assert not any(module.training or getattr(module, "gradient_checkpointing", 0) for module in model.modules())
        assert model.config.get_text_config().use_cache
        if fails:
            raise KeyboardInterrupt
    assert state_of(model) == before


def test_generation_uses_the_cache_and_no_dropout():
    model, inputs = build("llama", attention_dropout=0.5)
    expected = copy.deepcopy(model).generate(**inputs, max_new_tokens=3)
    model.train().gradient_checkpointing_enable()
    model.config.use_cache = model.generation_config.use_cache = False
    widths = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1]))
    with grpo_ops.generation_mode(model):
        assert torch.equal(model.generate(**inputs, max_new_tokens=3), expected)
    assert widths == [9, 1, 1]


def test_a_modules_own_train_method_runs_both_ways():
    class Merging(torch.nn.Linear):
        def train(self, mode=True):
            self.merged = not mode
            return super().train(mode)

    model = torch.nn.Sequential(Merging(2, 2), Merging(2, 2)).train()
    model[1].eval()
    with grpo_ops.generation_mode(model):
        assert [layer.merged for layer in model] == [True, True]
    assert [layer.merged for layer in model] == [False, True]


def test_only_a_module_is_accepted():
    with pytest.raises(TypeError, match="model is a str"), grpo_ops.generation_mode("gpt2"):
        pass
