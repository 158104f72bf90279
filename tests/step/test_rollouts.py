"""`Rollouts` in one process: the uncut batch's numbers, at the cost of the distinct tokens."""

import contextlib
import copy
import gc
import warnings
from random import Random

import peft
import pytest
import torch

import grpo_ops
from grpo_ops import LossConfig, Rollouts
from grpo_ops.sharing import attention, audit
from grpo_ops.sharing.carry import Piece
from tests.oracles import assert_near, dense_scores
from tests.step.trees import (
    TOLERANCE,
    Step,
    gradients_of,
    groups_of,
    logits_alone,
    ones,
    pad,
    random_rows,
    tiny_llama,
)


@contextlib.contextmanager
def passes_of(model, share_prefixes=True):
    """Lists the tokens that each pass gives the first MLP, negated without gradients.

    The probe and the audit hide from a hook on all modules. The call that finds the model's form has two tokens.
    """
    passes, mlp = [], next(each for name, each in model.named_modules() if name.endswith("0.mlp"))
    grpo_ops.compile(model, share_prefixes=share_prefixes)

    def note(module, args):
        if module is mlp and (tokens := args[0].shape[:2].numel()) > 2:
            passes.append(tokens if torch.is_grad_enabled() else -tokens)

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        yield passes
    grpo_ops.uncompile(model)


def plain_gradient(model, prompts, completions, advantages):
    mask = pad(ones(completions))
    logprobs, _ = dense_scores(logits_alone(model, prompts, completions), pad(completions), mask=mask)
    (-(logprobs * advantages[:, None]).sum() / mask.sum()).backward()
    return gradients_of(model)


@pytest.mark.parametrize("seed", range(96))
def test_random_trees_budgets_and_objectives(seed):
    random = Random(-seed)
    implementation = random.choice(["sdpa", "sdpa", "eager"])  # the op, or boxes
    model = tiny_llama(checkpointing=random.choice([None, False, True]), attn_implementation=implementation)
    step = Step.random(seed, model)
    if random.random() < 0.3:
        grpo_ops.compile(model, strict=True, share_prefixes=random.choice([None, True, False]))
    step.assert_matched(model, range(len(step.prompts)), random.choice([1, 8, 16, 30, 8192]), as_lists=seed % 3 == 0)
    assert_near(gradients_of(model), step.gradient, TOLERANCE, floor=1e-3)


@pytest.mark.parametrize("seed", range(12))
def test_a_loss_of_one_s_own(seed):
    random, model = Random(seed), tiny_llama()
    prompts, completions = random_rows(random)
    tokens, is_token = pad(completions), pad(ones(completions)) != 0
    mask, temperature = is_token & (torch.rand(tokens.shape) < 0.5), [0.7, 0.5 + torch.rand(tokens.shape)][seed % 2]
    by_row, by_token, candidates = torch.randn(len(tokens)), torch.randn(tokens.shape), torch.randn(len(tokens), 9, 2)

    def fn(logits, tokens, mask, by_row, by_token, is_token, candidates):
        assert logits.shape[:2] == tokens.shape == by_token.shape == (len(by_row), pad(completions).shape[1])
        logprobs = logits.log_softmax(-1).gather(-1, tokens[..., None])[..., 0]
        unscored = (logprobs * by_token * (is_token & ~mask)).sum()  # as a loss on tool output would be
        return ((logprobs * mask).sum(1) * by_row * candidates.mean((1, 2))).tanh().sum() + unscored

    scale = temperature if seed % 2 == 0 else temperature[..., None]
    expected = fn(
        logits_alone(model, prompts, completions) / scale, tokens, mask, by_row, by_token, is_token, candidates
    )
    expected.backward()
    gradient = gradients_of(model)
    rollouts = Rollouts(prompts, completions, mask=mask, temperature=temperature, max_tokens=random.choice([1, 20]))
    lists = [row[: len(each)].tolist() for row, each in zip(by_token, completions, strict=True)]
    loss = rollouts.loss_backward(grpo_ops.compile(model, strict=True), fn, by_row, lists, is_token, candidates)
    assert_near([loss, gradients_of(model)], [expected, gradient], TOLERANCE)


@pytest.mark.parametrize(
    ("max_tokens", "expected"),
    [
        (80, [80]),
        (45, [-39, 41, 39]),  # one row: the prompt is carried
        (16, [-39, 16, 16, 11, 39]),
        (1, [-39, *[6] * 8, 39]),
    ],
)
def test_a_group_costs_its_distinct_tokens(max_tokens, expected):
    model, rollouts = tiny_llama(), Rollouts(*groups_of(1, 8, 40, 5), max_tokens=max_tokens)
    with passes_of(model) as passes:
        rollouts.grpo_backward(model, torch.randn(8))
    assert passes == expected
    with passes_of(model) as passes:
        rollouts.logprobs(model)
    assert passes == [-abs(each) for each in expected[: max(1, len(expected) - 1)]]


def test_prefixes_are_carried_within_each_other():
    (system,), _ = groups_of(1, 1, 20, 1)
    prompts, completions = groups_of(2, 4, 11, 6)
    prompts, model, advantages = [system + each for each in prompts], tiny_llama(), torch.randn(8)
    with passes_of(model) as passes:
        Rollouts(prompts, completions, max_tokens=13).grpo_backward(model, advantages)
    assert passes == [-20, *[-10, 13, 13, 10] * 2, 20]
    assert_near(gradients_of(model), plain_gradient(model, prompts, completions, advantages), TOLERANCE)


def test_an_episode_s_turns_run_as_its_last():
    episodes, turns = groups_of(2, 1, 200, 1)[0], range(2, 200, 5)
    prompts = [ids[:end] for ids in episodes for end in turns]
    completions = [ids[end : end + 3] for ids in episodes for end in turns]
    model, advantages = tiny_llama(), torch.randn(len(prompts))
    with passes_of(model) as passes:
        Rollouts(prompts, completions, max_tokens=200).grpo_backward(model, advantages)
    assert passes == [200, 200]
    assert_near(gradients_of(model), plain_gradient(model, prompts, completions, advantages), TOLERANCE)


@pytest.mark.parametrize("kind", [tuple, dict])
def test_a_model_beside_a_value_head(kind):
    class ActorCritic(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.actor = tiny_llama()

        def forward(self, input_ids, attention_mask=None):
            logits, values = self.actor(input_ids, attention_mask=attention_mask).logits, input_ids.float()
            return (logits, values) if kind is tuple else {"values": values, "logits": logits}

    model, rows, advantages = ActorCritic(), groups_of(1, 4, 20, 5), torch.randn(4)
    Rollouts(*rows, max_tokens=11).grpo_backward(model, advantages)
    assert_near(gradients_of(model), plain_gradient(model.actor, *rows, advantages), TOLERANCE)


@pytest.mark.parametrize("score_all", [True, False])
@pytest.mark.parametrize("loss_type", ["dapo", "grpo"])
def test_rows_without_a_gradient_get_no_backward_pass(score_all, loss_type):
    (prompts, completions), model = groups_of(3, 4, 10, 5), tiny_llama()
    advantages = torch.tensor([0.0] * 4 + [1, -2, 6e-4, 3] + [0] * 4)
    config = LossConfig(loss_type=loss_type)
    with passes_of(model) as passes:
        out = Rollouts(prompts, completions, max_tokens=30).grpo_backward(
            model, advantages, config=config, score_all=score_all
        )
    assert passes == [-30, -30, 30][0 if score_all else 2 :]
    assert_near(gradients_of(model), plain_gradient(model, prompts, completions, advantages), TOLERANCE)
    logprobs, entropy = dense_scores(logits_alone(model, prompts, completions), pad(completions))
    ran = torch.ones(12, dtype=torch.bool) if score_all else advantages != 0
    assert_near([out.logprobs, out.metrics["entropy"]], [logprobs * ran[:, None], entropy[ran].mean()], TOLERANCE)
    assert out.counts["entropy"] == 5 * ran.sum()
    assert out.loss.item() == pytest.approx(-advantages.sum() / 12)


@pytest.mark.parametrize("rows", [0, 4])
def test_a_step_with_nothing_to_learn_gives_zeros(rows):
    (prompts, completions), model = groups_of(1, 4, 10, 5), tiny_llama()
    out = Rollouts(prompts[:rows], completions[:rows]).grpo_backward(model, [0.0] * rows, score_all=False)
    assert out.loss == 0
    assert out.logprobs.shape == (rows, 5 if rows else 0)
    assert not gradients_of(model).any()


def test_gradients_add_up_and_backward_is_the_caller_s():
    rows, model, advantages = groups_of(1, 4, 20, 5), tiny_llama(), torch.randn(4)
    rollouts = Rollouts(*rows, max_tokens=11)
    rollouts.grpo_backward(model, advantages)
    rollouts.grpo_backward(model, advantages, backward=lambda loss: (1024 * loss).backward())
    assert_near(gradients_of(model), 1025 * plain_gradient(model, *rows, advantages), TOLERANCE)


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("targets", [["q_proj"], ["v_proj", "lm_head"], ["down_proj"]], ids=str)
def test_adapters_get_the_prefix_s_gradient(reentrant, targets):
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    model, rows, advantages = peft.get_peft_model(tiny_llama(), config), groups_of(2, 3, 20, 5), torch.randn(6)
    expected = plain_gradient(model, *rows, advantages)
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with warnings.catch_warnings(action="error"):
        Rollouts(*rows, max_tokens=12).grpo_backward(model, advantages)
    assert_near(gradients_of(model), expected, TOLERANCE)


def test_under_autocast_every_pass_gives_gradients():
    """Autocast would reuse the weights that it cast for the carried prefix, without gradients."""
    model, rows, advantages = tiny_llama(torch.float32, initializer_range=0.05), groups_of(1, 4, 20, 5), torch.randn(4)
    with torch.autocast("cpu", torch.bfloat16):
        Rollouts(*rows, max_tokens=12).grpo_backward(model, advantages)
    assert_near(gradients_of(model), plain_gradient(model, *rows, advantages), 0.03)


def with_dropout(kind, reentrant=None):
    if kind == "attention":
        return tiny_llama(checkpointing=reentrant, attention_dropout=0.3)
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, lora_dropout=0.3)
    return peft.get_peft_model(tiny_llama(checkpointing=reentrant), config).train()


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("kind", ["adapter", "attention"])
def test_under_dropout_the_gradient_is_that_of_the_loss_with_the_same_draws(kind, reentrant):
    model, advantages = with_dropout(kind, reentrant), torch.randn(8)
    rollouts = Rollouts(*groups_of(2, 4, 20, 5), max_tokens=12)

    def loss():
        torch.manual_seed(1)
        return -(rollouts.logprobs(model) * advantages[:, None]).mean()

    torch.manual_seed(1)
    with warnings.catch_warnings(action="error"):
        rollouts.grpo_backward(model, advantages)
    gradient, parameters = gradients_of(model), [each for each in model.parameters() if each.requires_grad]
    start = torch.nn.utils.parameters_to_vector(parameters).detach()
    losses = []
    for distance in (1e-3, -1e-3):
        torch.nn.utils.vector_to_parameters(start + distance * gradient / gradient.norm(), parameters)
        losses.append(loss())
    assert_near((losses[0] - losses[1]) / 2e-3, gradient.norm(), 2e-3)


def test_under_dropout_prefixes_are_shared_and_each_call_draws_afresh():
    model, rollouts = with_dropout("adapter"), Rollouts(*groups_of(1, 8, 40, 5), max_tokens=45)
    with passes_of(model) as passes:
        first = rollouts.grpo_backward(model, torch.randn(8)).logprobs
    assert passes == [-39, 41, 39]
    assert (first - rollouts.logprobs(model)).abs().max() > 0.01


def test_under_dropout_the_quantile_is_that_of_the_entropies_that_train():
    model, rollouts = with_dropout("adapter"), Rollouts(*groups_of(8, 2, 10, 5), max_tokens=12)
    advantages, config = torch.randn(16, 5), LossConfig(top_entropy_quantile=0.5)
    out = rollouts.grpo_backward(model, advantages, config=config)
    expected = grpo_ops.loss_from_logprobs(out.logprobs, advantages, entropy=out.entropy, config=config)
    assert out.loss.item() == pytest.approx(expected.loss.item())


@pytest.mark.parametrize(
    ("rope", "trusted", "why", "expected"),
    [
        ("default", None, "shares no prefixes.*custom code", [45] * 4),  # the test's own hook
        ("dynamic", True, "runs a prefix in each pass.*rotary embedding depends on the length", [50, 50]),
    ],
)
def test_a_model_that_cannot_carry_is_right_and_says_so_once(rope, trusted, why, expected):
    model = tiny_llama(rope_parameters=dict(rope_type=rope, factor=2.0, rope_theta=1e4))
    rows, advantages = groups_of(1, 4, 40, 5), torch.randn(4)
    with pytest.warns(UserWarning, match=why) as caught, passes_of(model, trusted) as passes:  # noqa: PT031
        for _ in range(2):
            Rollouts(*rows, max_tokens=50).grpo_backward(model, advantages / 2)
    assert len(caught) == 1
    assert passes == expected * 2
    assert_near(gradients_of(model), plain_gradient(model, *rows, advantages), TOLERANCE)


def test_a_layer_that_runs_twice_is_not_carried():
    model, rows, advantages = tiny_llama(), groups_of(1, 4, 40, 5), torch.randn(4)
    model.model.layers[1] = model.model.layers[0]
    with pytest.warns(UserWarning, match="an attention layer runs twice"):
        Rollouts(*rows, max_tokens=50).grpo_backward(model, advantages)
    assert_near(gradients_of(model), plain_gradient(model, *rows, advantages), TOLERANCE)


@pytest.mark.parametrize("failing_pass", [1, 2])
def test_an_audit_that_fails_within_a_group_gives_no_wrong_gradient(monkeypatch, failing_pass):
    """Whole rows are right in any form. Only gradients that the prefix has collected by then cannot be repaid."""
    model, rows, advantages = tiny_llama(), groups_of(1, 4, 20, 5), torch.randn(4)
    verdicts = [None] * (1 + failing_pass) + ["it was told to"]  # the call that finds the form, and the prefix
    monkeypatch.setattr(audit, "is_due", lambda *_: bool(verdicts))
    monkeypatch.setattr(audit, "why_it_differs", lambda *_: verdicts.pop(0))
    rollouts = Rollouts(*rows, max_tokens=11)
    with pytest.warns(UserWarning, match="it was told to"):  # noqa: PT031
        if failing_pass == 2:
            with pytest.raises(RuntimeError, match="repeat the call"):
                rollouts.grpo_backward(model, advantages)
            model.zero_grad()
        rollouts.grpo_backward(model, advantages)
    assert_near(gradients_of(model), plain_gradient(model, *rows, advantages), TOLERANCE)


def test_the_audit_sees_a_fault_in_long_rows_under_dropout(monkeypatch):
    model, joined = with_dropout("adapter"), attention._with_carried

    def faulty(packing, layer, key, value):
        return joined(packing, layer, key, -value if packing.count > 30 else value)

    monkeypatch.setattr(attention, "_with_carried", faulty)
    with pytest.warns(UserWarning, match="differed from its plain forward pass"):
        Rollouts(*groups_of(1, 4, 40, 5), max_tokens=11).logprobs(model)


def test_an_error_frees_the_carried_prefix():
    def fn(*_):
        raise KeyError

    with pytest.raises(KeyError) as caught:  # its traceback holds the frames
        Rollouts(*groups_of(1, 4, 20, 5), max_tokens=11).loss_backward(tiny_llama(), fn)
    assert [each for each in gc.get_objects() if type(each) is Piece and each.kept] == [], caught


def test_a_model_under_torch_compile_is_right():
    model, rows, advantages = tiny_llama(), groups_of(1, 4, 20, 5), torch.randn(4)
    with pytest.warns(UserWarning, match="runs a prefix in each pass.*trunk_backend"):
        Rollouts(*rows, max_tokens=30).grpo_backward(torch.compile(model, backend="eager"), advantages)
    assert_near(gradients_of(model), plain_gradient(model, *rows, advantages), TOLERANCE)


def test_a_compiled_trunk_carries():
    model, rows, advantages = tiny_llama(checkpointing=False), groups_of(1, 4, 20, 5), torch.randn(4)
    expected = plain_gradient(copy.deepcopy(model), *rows, advantages)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "grpo_ops")
        Rollouts(*rows, max_tokens=12).grpo_backward(grpo_ops.compile(model, trunk_backend="aot_eager"), advantages)
    assert_near(gradients_of(model), expected, TOLERANCE)


def test_explain_shows_the_plan():
    model, rollouts = tiny_llama(), Rollouts(*groups_of(3, 8, 40, 5), max_tokens=45)
    advantages = torch.cat([torch.randn(8), torch.zeros(16)])
    report = str(grpo_ops.explain(model, lambda: rollouts.grpo_backward(model, advantages, score_all=False)))
    assert report.endswith(
        "Plan for 24 rows of 1,080 tokens, with max_tokens=45:\n"
        "  with a backward pass: 8 rows of 360 tokens; 119 tokens run in 3 passes, and 39 are carried\n"
        "  skipped: 16 rows of 720 tokens\n"
        "  rank 0: 119 tokens run in 3 passes"
    )
