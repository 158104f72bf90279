"""Finds a model's head, its last linear layer, from the modules themselves and never from its architecture's name."""

from torch import Tensor, nn

from grpo_ops._validation import FLOAT_DTYPES


def find_head(model: nn.Module) -> nn.Module | None:
    """The module that `get_output_embeddings()` or `lm_head` gives, if there is one."""
    try:
        head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]
    except (AttributeError, NotImplementedError):
        head = None
    head = head if isinstance(head, nn.Module) else getattr(model, "lm_head", None)
    return head if isinstance(head, nn.Module) else None


def vocabulary_sizes(head: nn.Module) -> set[int]:
    """The widths that the head's logits may have, or an empty set if they are not known. Its last layer decides."""
    for module in (head, *reversed(list(head.modules()))):
        if isinstance(size := getattr(module, "out_features", None), int):
            # Either may be wrong: resizing can leave `out_features` stale, and sharding or packing reshapes the weight.
            weights = [each for name, each in module.named_parameters() if name.split(".")[-1] == "weight"]
            return {size, *[len(weight) for weight in weights[:1] if weight.ndim == 2]}
    return set()


def embeddings_of(model: nn.Module) -> list[nn.Embedding]:
    return [module for module in model.modules() if isinstance(module, nn.Embedding)]


def head_or_tied(model: nn.Module) -> nn.Module | None:
    """The head, or the model itself if it has none and may multiply by its embeddings' weight instead.

    A transformers backbone, whose `get_output_embeddings()` is None, gives no logits, and the result is None.
    """
    if (head := find_head(model)) is not None:
        return head
    if any(hasattr(each, "get_output_embeddings") or find_head(each) is not None for each in model.modules()):
        return None
    return model if embeddings_of(model) else None


def has_packed_weights(module: nn.Module) -> bool:
    """Whether it is a quantised layer: its largest tensor is its own, in a dtype that our GEMMs cannot read."""
    own = (*module.parameters(recurse=False), *module.buffers(recurse=False))
    packed = [tensor.nbytes for tensor in own if tensor.ndim > 0 and tensor.dtype not in FLOAT_DTYPES]
    weight = getattr(module, "weight", None) if packed else None
    if not packed or (isinstance(weight, Tensor) and weight.ndim == 2 and weight.dtype in FLOAT_DTYPES):
        return False
    return all(tensor.nbytes <= max(packed) for tensor in (*module.parameters(), *module.buffers()))
