"""One group's forward pass, loss and backward pass through a Qwen3 with random weights, beside the plain batch.

It needs transformers, but no network: `python -m profiling.whole_step 4096 512`
"""

import argparse
import functools

import torch
import transformers

import grpo_ops
from grpo_ops._measure import MIB, describe_hardware, peak_memory, time_interleaved
from grpo_ops.cli.support import default_device
from grpo_ops.sharing.running import listening
from profiling.tables import table

GROUP = 8
MODELS = {
    "Qwen3-1.7B": dict(
        vocab_size=151_936, hidden_size=2048, intermediate_size=6144, num_hidden_layers=28, head_dim=128
    ),
    "tiny": dict(vocab_size=96, hidden_size=32, intermediate_size=48, num_hidden_layers=2, head_dim=8),
}
PLAIN, UNSHARED, SHARED = "Plain PyTorch", "Sharing off", "Shared"


def plain_loss(model, prompts, tokens, advantages):
    ids = torch.cat([prompts, tokens], 1)
    logits = grpo_ops.uncompile(model)(input_ids=ids, use_cache=False, logits_to_keep=tokens.shape[1] + 1).logits
    logprobs = logits[:, :-1].float().log_softmax(-1).gather(-1, tokens[..., None])[..., 0]
    return -((logprobs - logprobs.detach()).exp() * advantages[:, None]).mean()


def our_loss(model, prompts, tokens, advantages, *, share):
    logits = grpo_ops.completion_forward(grpo_ops.compile(model, share_prefixes=share), prompts, tokens).logits
    return grpo_ops.grpo_loss(logits, tokens, advantages).loss


def flops(model, prompt, completion, prompt_copies):
    """Each layer runs forward twice, for its checkpoint. Attention's backward pass takes 2.5 times its forward pass."""
    config, whole = model.config, prompt + completion
    tokens = prompt_copies * prompt + GROUP * completion
    scores = (prompt_copies * prompt**2 + GROUP * (whole**2 - prompt**2)) / 2
    weights = sum(each.numel() for each in model.model.layers.parameters() if each.ndim == 2)
    attention = 4.5 * 4 * scores * config.num_attention_heads * config.head_dim * config.num_hidden_layers
    return 4 * 2 * tokens * weights + attention + 3 * 2 * GROUP * completion * model.lm_head.weight.numel()


def measure(arguments, device):
    torch.manual_seed(0)
    config = transformers.Qwen3Config(
        num_attention_heads=16, num_key_value_heads=8, tie_word_embeddings=True, **MODELS[arguments.model]
    )
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
        prompts = torch.randint(config.vocab_size, (1, arguments.prompt)).expand(GROUP, -1)
        batch = prompts, torch.randint(config.vocab_size, (GROUP, arguments.completion)), torch.randn(GROUP)
    model.gradient_checkpointing_enable({"use_reentrant": False})

    def step(loss_of):
        model.zero_grad()
        loss_of(model, *batch).backward()

    losses = {SHARED: functools.partial(our_loss, share=None), UNSHARED: functools.partial(our_loss, share=False)}
    steps, gradients = {}, {}
    with listening() as outcomes:
        for name, loss_of in (losses | {PLAIN: plain_loss}).items():
            try:
                step(loss_of)  # the first call probes, checks and compiles
            except torch.OutOfMemoryError:
                print(f"{name} ran out of memory.")
                continue
            steps[name] = functools.partial(step, loss_of)
            gradients[name] = torch.cat([each.grad.flatten() for each in model.model.layers[0].parameters()]).float()
    print(*(f"{outcome.describe()}." for outcome in outcomes), "", sep="\n", flush=True)

    timings, rows = time_interleaved(steps, device, rounds=arguments.rounds, warmup=0), []
    work = {
        name: flops(model, arguments.prompt, arguments.completion, 1 if name == SHARED else GROUP) for name in steps
    }
    expected = gradients[list(steps)[-1]]
    for name, timing in timings.items():
        model.zero_grad()
        rate, error = work[name] / timing.median, (gradients[name] - expected).norm() / expected.norm()
        figures = f"{timing.median:.3f}", f"{timing.spread:.0%}", f"{rate / 1e12:.3g}"
        rows.append([name, *figures, f"{peak_memory(steps[name], device) / MIB:,.0f}", f"{error:.1e}"])
    print(table(["", "Seconds", "Spread", "TFLOP/s", "MiB", "Error"], rows))
    print("\nMiB includes the gradients. The error is that of the first layer's gradient, beside the last row's.")
    rates = {name: work[name] / timings[name].median for name in steps}
    if (shared := rates.pop(SHARED, None)) and rates:
        print(f"The shared step takes {max(rates.values()) / shared:.2f} times its FLOPs at the best unshared rate.")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", type=int, help="tokens in the prompt")
    parser.add_argument("completion", type=int, help="tokens in each completion")
    parser.add_argument("--model", choices=MODELS, default="Qwen3-1.7B", help="its shape (%(default)s)")
    parser.add_argument("--rounds", type=int, default=3)
    arguments, device = parser.parse_args(argv), default_device()
    print(
        f"{arguments.model}'s shape in bf16 with checkpointing, P={arguments.prompt}, T={arguments.completion}, "
        f"G={GROUP}, on {describe_hardware(device)}, with torch {torch.__version__}.",
        flush=True,
    )
    backends = torch.nn.attention.SDPBackend
    # Without cuDNN, the plain batch takes the same flash kernel as the shared one.
    with torch.nn.attention.sdpa_kernel([backends.FLASH_ATTENTION, backends.EFFICIENT_ATTENTION, backends.MATH]):
        measure(arguments, device)


if __name__ == "__main__":
    main()
