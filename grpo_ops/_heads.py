"""Finds a model's head, its last linear layer, from the modules themselves and never from its architecture's name."""

from torch import Tensor, nn

from grpo_ops._validation import FLOAT_DTYPES


def find_head(model: nn.Module) -> nn.Module | None:
    try:
        head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]
    except (AttributeError, NotImplementedError):
        head = None
    head = head if isinstance(head, nn.Module) else getattr(model, "lm_head", None)
    return head if isinstance(head, nn.Module) else None


def vocabulary_sizes(head: nn.Module) -> set[int]:
    """The widths that the head may have; none if any will do. A stack of layers is as wide as its last."""
    for module in (head, *reversed(list(head.modules()))):
        if isinstance(size := getattr(module, "out_features", None), int):
            # Resizing may leave the attribute behind, and sharding or packing the weight.
            weights = [each for name, each in module.named_parameters() if name.split(".")[-1] == "weight"]
            return {size, *[len(weight) for weight in weights[:1] if weight.ndim == 2]}
    return set()


def embeddings_of(model: nn.Module) -> list[nn.Embedding]:
    return [module for module in model.modules() if isinstance(module, nn.Embedding)]


def head_or_tied(model: nn.Module) -> nn.Module | None:
    """The head; or the model itself, if its embeddings may serve as one. A transformers backbone says they do not."""
    if (head := find_head(model)) is not None:
        return head
    if any(hasattr(each, "get_output_embeddings") or find_head(each) is not None for each in model.modules()):
        return None
    return model if embeddings_of(model) else None


def has_packed_weights(module: nn.Module) -> bool:
    """Whether its largest tensor is its own, and of a type that no GEMM of ours takes."""
    own = (*module.parameters(recurse=False), *module.buffers(recurse=False))
    packed = [tensor.nbytes for tensor in own if tensor.ndim > 0 and tensor.dtype not in FLOAT_DTYPES]
    weight = getattr(module, "weight", None) if packed else None
    if not packed or (isinstance(weight, Tensor) and weight.ndim == 2 and weight.dtype in FLOAT_DTYPES):
        return False
    return all(tensor.nbytes <= max(packed) for tensor in (*module.parameters(), *module.buffers()))
