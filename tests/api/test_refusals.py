"""Bad arguments get an error that names them, before any GEMM runs."""

import math

import pytest
import torch
from torch.autograd import forward_ad

import grpo_ops
from grpo_ops import KernelOptions, LossConfig
from tests.observe import cpu_work
from tests.ops.paths import every_path, every_path_without_triton
from tests.oracles import random_case

_IDS, _ONES = torch.zeros(2, 7, dtype=torch.long), torch.ones(2, 7)
_PACKED = {"logits": lambda logits: logits[:1], "tokens": _IDS[:1], "mask": None}

# Changed arguments (a function is applied to the good one), the error, and what it must say.
_BAD_VALUES = [
    ({"tokens": _IDS + 101}, IndexError, r"tokens holds the unmasked token id 101; expected ids in \[0, 101\)"),
    ({"tokens": _IDS - 100}, IndexError, "token id -100.*Mask padding"),
    ({"tokens": _IDS + 2**32}, IndexError, f"token id {2**32}"),
    ({"tokens": _IDS - 1, "support": _IDS[..., None]}, IndexError, "tokens holds .* -1"),
    ({"support": _IDS[..., None] + 101}, IndexError, "support holds .* 101"),
    ({"support": _IDS[..., None] - 2}, IndexError, "support holds .* -2"),
    ({"mask": _ONES * 0.5}, ValueError, "mask holds 0.5; expected only 0 and 1"),
    ({"mask": _ONES * math.nan}, ValueError, "mask holds nan"),
    ({"mask": _IDS + 2, "support": _IDS[..., None]}, ValueError, "mask holds 2"),
    ({"temperature": _ONES * 0}, ValueError, "temperature holds 0.0; expected positive"),
    ({"temperature": torch.tensor(math.nan)}, ValueError, "temperature holds nan"),
]
_BAD_FORMS = [
    ({"tokens": _IDS[:, 1:]}, ValueError, r"tokens has shape \(2, 6\); expected \(2, 7\).*not shifted"),
    ({"logits": lambda logits: logits[:, :-1]}, ValueError, "not shifted"),
    ({"tokens": _IDS.flatten()}, ValueError, r"tokens has shape \(14,\)"),
    ({"tokens": _ONES}, TypeError, "tokens has dtype torch.float32; expected torch.int64"),
    ({"tokens": _IDS.tolist()}, TypeError, "tokens is a list; expected a tensor"),
    ({"logits": _IDS[..., None]}, TypeError, "logits has dtype torch.int64"),
    ({"logits": (_ONES,)}, TypeError, "logits is a tuple"),
    ({"logits": torch.zeros(2, 7, 0)}, ValueError, "logits has shape .* at least one token"),
    ({"logits": torch.zeros(2, 7, 32), "tokens": _IDS + 77}, IndexError, "pass logits, not hidden states"),
    ({"mask": _ONES[:, 1:]}, ValueError, r"mask has shape \(2, 6\); expected \(2, 7\)"),
    ({"support": _IDS}, ValueError, r"support has shape \(2, 7\)"),
    ({"support": _ONES[..., None]}, TypeError, "support has dtype"),
    *(({"temperature": bad}, ValueError, f"temperature is {bad}") for bad in (0, -1.0, math.nan, math.inf)),
    ({"temperature": None}, TypeError, "temperature is a NoneType"),
    ({"temperature": torch.ones(2)}, ValueError, r"temperature has shape \(2,\)"),
]
_BAD_FOR_THE_LOSS = [
    ({"advantages": torch.ones(7)}, ValueError, r"advantages has shape \(7,\); expected \(2,\)"),
    ({**_PACKED, "advantages": torch.ones(7)}, ValueError, r"advantages has shape \(7,\); expected \(1,\)"),
    ({"advantages": 1.0}, TypeError, "advantages is a float"),
    ({"old_logprobs": _ONES[:, 1:]}, ValueError, "old_logprobs has shape"),
    ({"sampler_logprobs": _IDS}, TypeError, "sampler_logprobs has dtype"),
    ({"config": LossConfig(beta=0.1)}, ValueError, "ref_logprobs is None.*beta is 0.1"),
    ({"config": {"beta": 0.1}}, TypeError, "config is a dict"),
    ({"config": LossConfig(loss_type="vespo"), "sampler_logprobs": _ONES}, ValueError, "mode is 'sequence_mask'"),
    ({"accumulation_steps": 0}, ValueError, "accumulation_steps is 0"),
    ({"accumulation_steps": 2.0}, TypeError, "accumulation_steps is a float"),
    ({"num_tokens": -1}, ValueError, "num_tokens is -1"),
    ({"num_tokens": math.nan}, ValueError, "num_tokens is nan"),
    ({"num_tokens": torch.tensor(-3)}, ValueError, "num_tokens is -3"),
    ({"num_sequences": -1}, ValueError, "num_sequences is -1"),
    ({"num_sequences": torch.tensor(-3)}, ValueError, "num_sequences is -3"),
    ({"num_tokens": torch.ones(2)}, ValueError, "num_tokens has shape"),
    ({"group": "world"}, TypeError, "group is a str"),
    ({"cu_seqlens": torch.tensor([0, 3, 7])}, ValueError, "expected one row"),
    ({"logits": lambda logits: logits[0], "tokens": _IDS[0], "mask": None}, ValueError, "or one row with cu_seqlens"),
    *(
        ({**_PACKED, "cu_seqlens": torch.tensor(bounds)}, ValueError, "cu_seqlens is .* from 0 to the 7 tokens")
        for bounds in ([1, 3, 7], [0, 3, 6], [0, 8, 7])
    ),
]


def _cases(rows):
    return pytest.mark.parametrize(("changes", "error", "message"), rows, ids=[row[2][:32] for row in rows])


def _refused(function, path, changes, error, message):
    case = path.case()
    arguments = {"logits": path.logits(case), "tokens": case.tokens, "mask": case.mask}
    if function is grpo_ops.grpo_loss:
        arguments["advantages"] = case.advantages
    arguments |= {name: value(arguments[name]) if callable(value) else value for name, value in changes.items()}
    with cpu_work() as work, pytest.raises(error, match=message):
        function(**arguments)
    assert work.multiplications == 0


@every_path
@_cases(_BAD_VALUES)
def test_bad_values(path, changes, error, message):
    _refused(grpo_ops.selective_log_softmax, path, changes, error, message)
    _refused(grpo_ops.grpo_loss, path, changes, error, message)


@every_path_without_triton
@_cases(_BAD_FORMS)
def test_bad_forms(path, changes, error, message):
    _refused(grpo_ops.selective_log_softmax, path, changes, error, message)
    _refused(grpo_ops.grpo_loss, path, changes, error, message)


@every_path_without_triton
@_cases(_BAD_FOR_THE_LOSS)
def test_bad_arguments_of_the_loss(path, changes, error, message):
    _refused(grpo_ops.grpo_loss, path, changes, error, message)


@_cases(
    [
        ({"config": LossConfig(entropy_coef=0.1)}, ValueError, "entropy is None"),
        ({"entropy": _ONES[:1]}, ValueError, "entropy has shape"),
        ({"mask": _ONES * 2}, ValueError, "mask holds 2"),
        ({"logprobs": _IDS}, TypeError, "logprobs has dtype"),
        ({"logprobs": _ONES[..., None]}, ValueError, r"logprobs has shape \(2, 7, 1\)"),
    ]
)
def test_bad_arguments_of_loss_from_logprobs(changes, error, message):
    with pytest.raises(error, match=message):
        grpo_ops.loss_from_logprobs(**{"logprobs": -_ONES, "advantages": torch.ones(2), **changes})


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"loss_type": "ppo"}, ValueError),
        ({"importance_sampling_level": "batch"}, ValueError),
        ({"vllm_importance_sampling_mode": None}, ValueError),
        ({"max_completion_length": None, "loss_type": "dr_grpo"}, ValueError),
        ({"max_completion_length": 0}, ValueError),
        ({"max_completion_length": 2.5}, TypeError),
        ({"epsilon": -0.1}, ValueError),
        ({"epsilon_high": math.nan}, ValueError),
        ({"beta": math.inf}, ValueError),
        ({"beta": "0.1"}, TypeError),
        ({"beta": True}, TypeError),
        ({"use_bias_correction_kl": 1}, TypeError),
        ({"top_entropy_quantile": 1.5}, ValueError),
        ({"off_policy_mask_threshold": math.nan}, ValueError),
        ({"sapo_temperature_neg": 0.0}, ValueError),
        ({"vllm_importance_sampling_clip_min": 4.0}, ValueError),
    ],
    ids=str,
)
def test_bad_loss_configs(settings, error):
    name, value = next(iter(settings.items()))
    with pytest.raises(error, match=f"LossConfig.{name} is {value!r}; expected"):
        LossConfig(**settings)


@every_path
@pytest.mark.parametrize("use", ["loss", "scores", "support"])
def test_a_second_derivative_is_refused(path, use):
    case = path.case()
    if use == "scores":
        value = grpo_ops.selective_log_softmax(path.logits(case), case.tokens).sum()
    else:
        value = path.loss(case, support=case.tokens.roll(1)[..., None] if use == "support" else None).loss
    with pytest.raises(RuntimeError, match="no second derivative"):
        case.gradients(value, create_graph=True)
    assert all(gradient.any() for gradient in case.gradients(value))


def test_a_forward_mode_derivative_is_refused():
    case = random_case(2, 7, 101, 101)
    with forward_ad.dual_level(), torch.no_grad():
        dual = forward_ad.make_dual(case.hidden, torch.ones_like(case.hidden))
        head = (dual, case.weight, None, None, 1.0, None, None, "", "")
        for call in (
            lambda: grpo_ops.grpo_loss(dual, case.tokens, case.advantages),
            lambda: grpo_ops.selective_log_softmax(case.hidden, case.tokens, temperature=dual[..., 0].abs()),
            lambda: grpo_ops.loss_from_logprobs(dual[..., 0], case.advantages),
            lambda: torch.ops.grpo_ops.linear_statistics(*head, case.tokens, None, False),
        ):
            with pytest.raises(RuntimeError, match="no forward-mode derivative"):
                call()


def test_a_workspace_too_small_for_one_row_names_the_way_out():
    case = random_case(size=8)
    logits = grpo_ops.defer_logits(*case.head, options=KernelOptions(workspace_bytes=200))
    with pytest.raises(ValueError, match=r"workspace_bytes is 200; expected at least \d+, or recompute=True"):
        grpo_ops.grpo_loss(logits, case.tokens, case.advantages)
