"""Registers grpo_ops' engine with verl. It is the one module that acts on import, which verl does in each worker:

    python -m verl.trainer.main_ppo ... actor_rollout_ref.model.external_lib=grpo_ops.integrations.verl

verl looks for an engine of its device and vendor before it takes its own, which is of the device alone. So we register
for that pair, and patch nothing. Only language models are registered, so the critic stays verl's.
"""

import contextlib
import warnings

__all__: list[str] = []

_TESTED_VERSION = "0.9.1"
_BACKENDS = "fsdp", "fsdp2", "fsdp_turbo", "megatron", "veomni", "torchtitan", "automodel"

try:
    import verl
except ModuleNotFoundError as error:
    raise ImportError(f"grpo_ops.integrations.verl needs verl {_TESTED_VERSION}") from error


def _register() -> None:
    # These names may not exist in another release.
    from verl.utils.device import get_device_name, get_vendor
    from verl.workers.engine import EngineRegistry

    from grpo_ops.integrations.verl_engine import PlannedEngine, engine_in_place_of

    for backend in _BACKENDS:
        # The backend may not be installed, or not for this device, or another plug-in may hold the pair.
        with contextlib.suppress(AssertionError, ValueError):
            engine = engine_in_place_of(EngineRegistry.get_engine_cls("language_model", backend))
            EngineRegistry.register("language_model", backend, get_device_name(), get_vendor())(engine)
    if (chosen := EngineRegistry.get_engine_cls("language_model", "fsdp")) is not PlannedEngine:
        warnings.warn(
            f"grpo_ops: {chosen.__name__} runs in place of our engine, because another plug-in, VERL_ENGINE_DEVICE or "
            "VERL_ENGINE_VENDOR selects it.",
            stacklevel=1,
        )


if verl.__version__ == _TESTED_VERSION:
    _register()
else:
    warnings.warn(
        f"grpo_ops: verl's own engine runs, because verl {verl.__version__} is installed; expected {_TESTED_VERSION}.",
        stacklevel=1,
    )
