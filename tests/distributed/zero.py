"""DeepSpeed as the tests use it."""


def import_deepspeed():
    import deepspeed

    # Its shared-memory all-reduce would be compiled first, which takes a minute. gloo does the same sums.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed


def zero_config(stage, **settings):
    """Stage 3 keeps no parameter gathered, although all are tiny. Small buckets save allocating gigabytes."""
    zero = dict(stage=stage, reduce_bucket_size=10_000, allgather_bucket_size=10_000)
    zero.update(stage3_param_persistence_threshold=0, stage3_max_reuse_distance=0, stage3_prefetch_bucket_size=2_000)
    defaults = dict(train_micro_batch_size_per_gpu=4, gradient_accumulation_steps=1, gradient_clipping=0.0)
    return {**defaults, "zero_optimization": zero, "zero_allow_untested_optimizer": True, **settings}


def full_weights(parameters):
    with import_deepspeed().zero.GatheredParameters(parameters):
        return [parameter.detach().clone() for parameter in parameters]
