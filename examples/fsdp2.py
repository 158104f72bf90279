"""GRPO under FSDP2: teaches a tiny Llama to write even token ids, and saves an ordinary checkpoint.

    torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 examples/fsdp2.py checkpoint/

It uses NCCL and bf16 if each process has a GPU, else gloo on the CPU. `--model` takes any causal language model.
"""

import argparse
import datetime
import os

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoModelForCausalLM, LlamaConfig

import grpo_ops

PROMPTS, SAMPLES, LENGTH = 2, 8, 6  # on each rank


def load(name):
    if name is not None:
        return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    sizes = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4)
    return AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=128, **sizes))


def shard(model, device):
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(torch.bfloat16 if device.type == "cuda" else None, reduce_dtype=torch.float32)
    for block in model.get_decoder().layers:
        fully_shard(block, mesh=mesh, mp_policy=policy)
    # The head stays in the root group, which is not resharded after forward, so the loss reads it in place.
    return fully_shard(model, mesh=mesh, mp_policy=policy)


def train_step(model, optimizer, device):
    prompts = torch.randint(3, model.config.vocab_size, (PROMPTS, 4), device=device).repeat_interleave(SAMPLES, 0)
    with grpo_ops.generation_mode(model):
        # Each token gathers weights, so all ranks must decode as many. With an end token, pass synced_gpus=True.
        sampling = dict(do_sample=True, temperature=1.0, top_k=0, top_p=1.0, eos_token_id=None, pad_token_id=0)
        ids = model.generate(prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=LENGTH, **sampling)
    completions = ids[:, prompts.shape[1] :]
    rewards = (completions % 2 == 0).float().mean(1).view(PROMPTS, SAMPLES)
    advantages = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)).flatten()

    # Every rank makes this call. It moves rows between the ranks, and divides by the tokens of them all.
    grpo_ops.Rollouts(prompts, completions).grpo_backward(model, advantages)
    optimizer.step()
    optimizer.zero_grad()

    dist.all_reduce(reward := rewards.mean())  # for the log
    return reward.item() / dist.get_world_size()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", help="the folder for the checkpoint")
    parser.add_argument("--model", help="a checkpoint to start from; by default a tiny model with random weights")
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--learning-rate", type=float, default=2e-2, help="about 1e-6 suits a pretrained model")
    args = parser.parse_args()
    os.makedirs(args.output, exist_ok=True)  # a bad path fails now, and not after the training

    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=datetime.timedelta(minutes=5))

    torch.manual_seed(0)  # the same weights on every rank
    model = grpo_ops.compile(shard(load(args.model), device).to(device).train(), strict=True)
    optimizer = torch.optim.AdamW(model.parameters(), args.learning_rate)
    torch.manual_seed(1 + dist.get_rank())  # but different prompts and samples
    for step in range(args.steps):
        reward = train_step(model, optimizer, device)
        if dist.get_rank() == 0:
            print(f"step {step:3d}  reward {reward:.3f}", flush=True)

    weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    dist.barrier()
    is_first = dist.get_rank() == 0
    dist.destroy_process_group()
    if is_first:
        model.save_pretrained(args.output, state_dict=weights)


if __name__ == "__main__":
    main()
    os._exit(0)  # gloo's threads outlive the process group, and can abort an interpreter that is shutting down
