"""Two optimiser steps under some layout, against one process that trains the unmodified model on the whole batch."""

import contextlib
import copy
from dataclasses import dataclass, fields

import peft
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from transformers import Gemma2ForCausalLM, LlamaForCausalLM, PhiForCausalLM

import grpo_ops
from tests.distributed.ranks import device
from tests.oracles import dense_scores, relative_error

VOCABULARY, LEARNING_RATE, TEMPERATURE = 211, 0.5, 0.8
_FAMILIES = {"llama": LlamaForCausalLM, "softcap": Gemma2ForCausalLM, "bias": PhiForCausalLM}


def build(family="llama", *, tied=False, lora=None, frozen_head=False, checkpointing=None, vocabulary=VOCABULARY):
    """The same model on every rank. `lora` lists target modules; `checkpointing` is `use_reentrant`."""
    torch.manual_seed(0)
    sizes = dict(hidden_size=32, intermediate_size=48, num_attention_heads=4, num_key_value_heads=2, head_dim=8)
    config = _FAMILIES[family].config_class(
        vocab_size=vocabulary, num_hidden_layers=2, tie_word_embeddings=tied, initializer_range=0.2, **sizes
    )
    config.use_cache, config.final_logit_softcapping = False, 3.0
    model = _FAMILIES[family](config)
    if model.lm_head.bias is not None:
        torch.nn.init.normal_(model.lm_head.bias)
    model.lm_head.requires_grad_(not frozen_head)
    if checkpointing is not None:
        model.gradient_checkpointing_enable({"use_reentrant": checkpointing})
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=lora, init_lora_weights=False))
    return model.to(device()).train()


def shard(model, group, reshard, *, mesh=None, **settings):
    """FSDP2 on each block and the root. `group` says which group the head is in, and `reshard` applies to that one."""
    settings["mesh"] = mesh or init_device_mesh(device().type, (dist.get_world_size(),))
    trunk, head = model.get_decoder(), model.get_output_embeddings()
    for block in trunk.layers:
        fully_shard(block, **settings)
    if group == "with norm":
        fully_shard([trunk.norm, head], reshard_after_forward=reshard, **settings)
    elif group != "root":
        fully_shard(head if group == "own" else [trunk.embed_tokens, head], reshard_after_forward=reshard, **settings)
    return fully_shard(model, reshard_after_forward=reshard if group == "root" else None, **settings)


@dataclass(frozen=True)
class Batch:
    ids: Tensor
    mask: Tensor
    advantages: Tensor

    @property
    def tokens(self):
        return self.ids[:, 1:]

    def part(self, number, count):
        return Batch(*(getattr(self, field.name).chunk(count)[number] for field in fields(self)))


def batch_of(step, idle=None, vocabulary=VOCABULARY):
    """Eight sequences of unequal lengths. `idle` leaves one half, the other at each step, with nothing to learn."""
    generator = torch.Generator().manual_seed(step)
    ids = torch.randint(vocabulary, (8, 10), generator=generator)
    mask = torch.arange(9) < torch.tensor([1, 2, 4, 3, 9, 7, 9, 8])[:, None]
    advantages = torch.randn(8, generator=generator)
    advantages[2] = 0
    if idle is not None:
        {"no tokens": mask, "zero advantages": advantages}[idle].chunk(2)[step % 2].zero_()
    return Batch(ids.to(device()), mask.to(device()), advantages.to(device()))


def logprobs_of(logits, batch):
    return grpo_ops.selective_log_softmax(logits[:, :-1], batch.tokens, mask=batch.mask, temperature=TEMPERATURE)


def fused_loss(logits, batch, count):
    keywords = dict(mask=batch.mask, temperature=TEMPERATURE, num_tokens=count)
    return grpo_ops.grpo_loss(logits[:, :-1], batch.tokens, batch.advantages, **keywords).loss


def logprob_loss(logits, batch, count):
    """Takes the route that reads the head again in the backward pass."""
    return -(logprobs_of(logits, batch) * batch.advantages[:, None]).sum() / count


def handwritten_loss(logits, batch, count):
    logprobs = (logits[:, :-1] / TEMPERATURE).log_softmax(-1).gather(-1, batch.tokens[..., None])[..., 0]
    return -(logprobs * batch.mask * batch.advantages[:, None]).sum() / count


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


class Trainer:
    """SGD on `model`, each of `replicas` groups of ranks taking its part of a batch."""

    loss = staticmethod(fused_loss)

    def __init__(self, model, replica=None, replicas=None, *, micro_batches=1, loss=None):
        self.model, self.micro_batches, self.loss = model, micro_batches, loss or self.loss
        self.replica = dist.get_rank() if replica is None else replica
        self.replicas = replicas or dist.get_world_size()
        self.trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.SGD(self.trainable, LEARNING_RATE, foreach=False)

    def weights(self):
        return [whole(parameter) for parameter in self.trainable]

    def accumulating(self):
        return contextlib.nullcontext()

    def backward(self, loss):
        loss.backward()

    def step(self):
        self.optimizer.step()
        self.optimizer.zero_grad()

    def logits(self, batch):
        return self.model(input_ids=batch.ids).logits

    def train(self, batch):
        """Returns the log-probs of a pass without gradients, which comes first, as in GRPO."""
        own = batch.part(self.replica, self.replicas)
        with torch.no_grad():
            logprobs = logprobs_of(self.logits(own), own)
        for number in range(self.micro_batches):
            part = own.part(number, self.micro_batches)
            with self.accumulating() if number < self.micro_batches - 1 else contextlib.nullcontext():
                self.backward(self.loss(self.logits(part), part, batch.mask.sum() / self.replicas))
        self.step()
        return logprobs


class Reference(Trainer):
    """One process, fp64, and no code of the library's."""

    loss = staticmethod(handwritten_loss)

    def __init__(self, model):
        super().__init__(copy.deepcopy(model).double(), 0, 1)

    def train(self, batch):
        logits = self.logits(batch)
        self.backward(self.loss(logits, batch, batch.mask.sum()))
        self.step()
        return dense_scores(logits[:, :-1].detach(), batch.tokens, mask=batch.mask, temperature=TEMPERATURE)[0]


def assert_trains_alike(trainer, reference, idle=None, *, tolerance=1e-3, vocabulary=VOCABULARY):
    """SGD's update is the gradient, so this sees it as the optimiser does, whichever wrapper holds it."""
    for step in range(2):
        batch, before = batch_of(step, idle, vocabulary), (trainer.weights(), reference.weights())
        logprobs, expected = trainer.train(batch), reference.train(batch)
        assert relative_error(logprobs, expected.chunk(trainer.replicas)[trainer.replica]) <= tolerance
        ours, theirs = (
            [(old - new).double() for old, new in zip(weights, side.weights(), strict=True)]
            for weights, side in zip(before, (trainer, reference), strict=True)
        )
        largest = max(update.norm() for update in theirs)
        assert largest > 1e-2
        for number, (actual, wanted) in enumerate(zip(ours, theirs, strict=True)):
            # The floor is for a gradient that is zero but for rounding, as that of a key's bias is.
            error, size = (actual - wanted).norm(), wanted.norm().clamp(min=1e-3 * largest)
            assert error <= tolerance * size, f"step {step}, parameter {number}: relative error {error / size:.3g}"
