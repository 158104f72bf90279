"""Each trainer's own code, from its call of the model to log-probs and entropies, with what it reads from `self`.

A step takes a model and `[B, T]` ids, and returns those two. Where a trainer asks for a GPU, it is told there is one.
"""

import functools
import importlib
from types import SimpleNamespace

import torch
import transformers

TEMPERATURE = 0.75  # exact in bf16


def policy(vocabulary, hidden):
    """Without layers, so that each GEMM is the head's."""
    sizes = {"hidden_size": hidden, "num_attention_heads": 1, "num_hidden_layers": 0}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=vocabulary, **sizes))
    torch.nn.init.normal_(model.lm_head.weight, std=2 / hidden**0.5)
    return model


def attention_mask(ids):
    return (torch.arange(ids.shape[1]) < ids.shape[1] - torch.arange(len(ids))[:, None] % 2).to(ids)


class _MicroBatch(dict):
    @property
    def batch_size(self):
        return [self["input_ids"].shape[0]]


def verl(releases, *, packed, flash, padding=0):
    if flash:
        releases.add_flash_attention()
    utilities = [f"verl.utils.{name}" for name in ("torch_functional", "tensordict_utils", "dataset.dataset_utils")]
    name = "verl.workers.engine.fsdp.transformer_impl"
    utilities += "verl.workers.utils.padding", "verl.workers.engine.utils"
    module = releases.load("verl", name, *utilities, absent=["tensordict"])
    assert flash == module.verl_F.FLAH_ATTN_CROSS_ENTROPY_LOSS_AVAILABLE
    releases.replace(module, "extract_multi_modal_inputs", dict)
    engine = object.__new__(module.FSDPEngineWithLMHead)
    engine.engine_config = SimpleNamespace(entropy_checkpointing=False, entropy_from_logits_with_chunking=False)
    engine.pad_to_length = engine.use_ulysses_sp = engine.pass_packed_cu_seqlens = False
    engine._get_packed_pad_size = lambda _: padding
    engine.compute_entropy_from_logits = torch.compile(module.verl_F.entropy_from_logits, dynamic=True)

    def step(model, ids):
        rows = [row[mask == 1] for row, mask in zip(ids, attention_mask(ids), strict=True)]
        batch = _MicroBatch(temperature=TEMPERATURE, use_remove_padding=packed, calculate_entropy=True)
        batch["input_ids"] = torch.nested.as_nested_tensor(rows, layout=torch.jagged)
        positions = [torch.arange(len(row), device=ids.device) for row in rows]
        batch["position_ids"] = torch.nested.as_nested_tensor(positions, layout=torch.jagged)
        inputs, arguments = engine.prepare_model_inputs(batch)
        found = engine.prepare_model_outputs(model(**inputs, use_cache=False), arguments, batch, None)
        return found["log_probs"].values(), found["entropy"].values()

    return step


def openrlhf(releases, *, packed=False):
    releases.add_flash_attention()
    names = [f"openrlhf.models.{name}" for name in ("actor", "utils", "ring_attn_utils")]
    module = releases.load("openrlhf", *names, absent=["deepspeed"])

    def step(model, ids):
        actor = SimpleNamespace(model=model, packing_samples=packed, temperature=TEMPERATURE)
        masks = attention_mask(ids)[:, 1:], attention_mask(ids)
        logprobs, output = module.Actor.forward(actor, ids, *masks, return_output=True, return_entropy=True)
        return logprobs, output.entropy

    return step


def skyrl(releases, *, packed=False):
    releases.add_flash_attention()
    names = [f"skyrl.backends.skyrl_train.{name}" for name in ("workers.model_wrapper", "utils.torch_utils")]
    module = releases.load("skyrl", *names, absent=["jaxtyping", "loguru"])
    chosen = module.logprobs_from_logits

    def as_on_a_gpu(logits, *args, **kwargs):
        on_a_gpu = SimpleNamespace(is_cuda=True, shape=logits.shape, reshape=logits.reshape)
        return chosen(on_a_gpu, *args, **kwargs)

    releases.replace(module, "logprobs_from_logits", as_on_a_gpu)
    entropy = torch.compile(module.chunked_entropy_from_logits, dynamic=True)
    settings = {"is_vlm": False, "remove_microbatch_padding": packed, "sequence_parallel_size": 1}
    settings["attn_implementation"] = "flash_attention_2"

    def step(model, ids):
        wrapper = SimpleNamespace(
            model=model, chunked_entropy_from_logits_fn=entropy, logprobs_chunk_size=1024, **settings
        )
        arguments = ids, ids.shape[1] - 1, attention_mask(ids), TEMPERATURE
        logprobs, output = module.HFModelWrapper.forward(wrapper, *arguments, return_output=True, compute_entropy=True)
        return logprobs, output["entropy"][:, :-1]

    return step


def ms_swift(releases, *, padding_free):
    releases.add("trl==0.29", "trl", absent=["requests", "urllib3"])
    names = "swift.rlhf_trainers.grpo_trainer", "swift.rlhf_trainers.utils"
    module = releases.load("ms-swift", *names, absent=["json_repair", "modelscope", "msgspec", "pydantic"])
    template = SimpleNamespace(padding_free=padding_free)
    trainer = SimpleNamespace(
        model_kwarg_keys=["use_cache", "logits_to_keep"], temperature=TEMPERATURE, template=template
    )

    def step(model, ids):
        inputs = {"input_ids": ids}
        if padding_free:  # as its collator packs them
            positions = torch.arange(ids.shape[1], device=ids.device).repeat(1, len(ids))
            inputs = {"input_ids": (ids := ids.view(1, -1)), "position_ids": positions}
        arguments = model, inputs, ids.shape[1] - 1, ids
        return module.GRPOTrainer._get_logps_via_local_forward(trainer, *arguments, compute_entropy=True)

    return step


def torchtitan(releases):
    names = "rl.trainer.losses.dapo", "components.loss", "distributed.local_compile"
    module = releases.load("torchtitan", *(f"torchtitan.{name}" for name in names), absent=["spmd_types"])
    local_compile = importlib.import_module("torchtitan.distributed.local_compile")
    releases.replace(local_compile, "is_in_batch_invariant_mode", lambda: False)
    local_compile.apply_local_compile(["loss"])
    releases.replace(module, "spmd_mesh_group", lambda _: None)
    scored, own = [], module.compute_logprobs
    releases.replace(
        module, "compute_logprobs", lambda *args, **kwargs: scored.append(own(*args, **kwargs)) or scored[-1]
    )
    loss = module.DAPOLoss(SimpleNamespace(ratio_clip_low=0.2, ratio_clip_high=0.2, global_vocab_size=None))

    def step(model, ids):
        mask, ones = attention_mask(ids).flatten() == 1, torch.ones(ids.numel(), device=ids.device)
        labels = ids.roll(-1, 1).flatten().masked_fill(~mask, -100)
        given = {"generator_logprobs": -ones, "temperature": ones - ids.flatten() % 3 / 8, "advantages": ones}
        loss(model(ids).logits.flatten(0, 1), labels, loss_mask=mask, **given)
        return scored.pop()

    return step


def trl(releases, *, version):
    releases.add(f"trl=={version}", "trl", absent=["requests", "urllib3"])
    module, utilities = (importlib.import_module(f"trl.trainer.{name}") for name in ("grpo_trainer", "utils"))
    trainer = object.__new__(module.GRPOTrainer)
    trainer.model_kwarg_keys, trainer.temperature = ["logits_to_keep"], TEMPERATURE
    trainer.use_liger_kernel, trainer._entropy_bonus_enabled = False, True
    trainer.args, trainer.accelerator = SimpleNamespace(report_to=[]), SimpleNamespace(is_main_process=False)
    trainer.state = SimpleNamespace(global_step=0)
    if hasattr(utilities, "_supports_trl_loss_kernel"):
        releases.replace(utilities, "_supports_trl_loss_kernel", lambda *_: True)

    def step(model, ids):
        arguments = model, ids, attention_mask(ids), ids.shape[1] - 1
        return trainer._get_per_token_logps_and_entropies(*arguments, compute_entropy=True)[:2]

    return step


STEPS = {
    "verl, packed": functools.partial(verl, packed=True, flash=True),
    "verl, padded": functools.partial(verl, packed=False, flash=True),
    "verl without flash-attn": functools.partial(verl, packed=True, flash=False),
    "OpenRLHF": openrlhf,
    "SkyRL": skyrl,
    "ms-swift": functools.partial(ms_swift, padding_free=False),
    "ms-swift with padding_free": functools.partial(ms_swift, padding_free=True),
    "torchtitan": torchtitan,
    **{f"TRL {version}": functools.partial(trl, version=version) for version in ("1.0", "1.9", "1.14")},
}
