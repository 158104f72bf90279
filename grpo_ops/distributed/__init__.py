"""Everything that the library knows about DDP, FSDP, DeepSpeed and tensor parallelism.

They raise two problems. FSDP and ZeRO free a head's gathered weight when its forward pass returns, but deferred logits
use it later: see `wrappers.py` and `deepspeed.py`. Tensor parallelism splits the vocabulary over ranks, so that each
row's sums must be combined: see `shard.py`, `dtensor.py` and `collectives.py`.
"""
