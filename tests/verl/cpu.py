"""A CPU platform for verl, through its own plug-in interface. Import it before any of verl's workers."""

import contextlib
import types

import torch
from torch.distributed.fsdp import _init_utils
from verl.plugin.platform import PlatformBase, PlatformRegistry, set_platform


def _nothing(*args, **kwargs):
    return None


_DEVICE = types.SimpleNamespace(
    **dict.fromkeys("empty_cache synchronize set_device manual_seed reset_peak_memory_stats".split(), _nothing),
    **dict.fromkeys("memory_allocated memory_reserved max_memory_allocated max_memory_reserved".split(), lambda: 0),
    mem_get_info=lambda: (0, 0),
    get_device_name=lambda: "CPU",
    is_available=lambda: True,
    current_device=lambda: "cpu",
    get_rng_state=torch.get_rng_state,
    set_rng_state=torch.set_rng_state,
)


@PlatformRegistry.register(platform="cpu")
class CpuPlatform(PlatformBase):
    device_name, vendor_name, device_module = "cpu", "any", _DEVICE
    set_device = synchronize = manual_seed = manual_seed_all = set_allocator_settings = empty_cache = _nothing
    profiler_start = profiler_stop = cudart = _nothing

    def is_available(self):
        return True

    def is_ipc_supported(self):
        return False

    def current_device(self):
        return torch.device("cpu")

    def device_count(self):
        return 1

    def get_device_capability(self, device_index=0):
        return None, None

    def communication_backend_name(self):
        return "gloo"

    def visible_devices_envvar(self):
        return "CUDA_VISIBLE_DEVICES"

    def nvtx_range(self, msg):
        return contextlib.nullcontext()

    def ray_resource_name(self):
        return "GPU"  # Ray only counts them

    def ray_noset_envvars(self):
        return []


set_platform(CpuPlatform())
# FSDP1 refuses to broadcast its first weights from a CPU, though gloo can.
_init_utils._check_module_states_for_sync_module_states = _nothing
torch.Tensor.pin_memory = lambda tensor: tensor  # for the reference model. It needs a GPU.

from verl.workers.engine import EngineRegistry, fsdp  # noqa: E402  (these read the platform on import)

EngineRegistry.register("language_model", ["fsdp", "fsdp2"], "cpu")(fsdp.FSDPEngineWithLMHead)
EngineRegistry.register("language_model", "fsdp_turbo", "cpu")(fsdp.FSDPTurboEngineWithLMHead)
EngineRegistry.register("value_model", ["fsdp", "fsdp2"], "cpu")(fsdp.transformer_impl.FSDPEngineWithValueHead)
