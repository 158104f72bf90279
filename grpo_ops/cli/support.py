"""What the subcommands share: one-line errors, optional packages and argument types."""

import argparse
import contextlib
import importlib
from collections.abc import Iterator
from types import ModuleType

import torch

from grpo_ops.kernels.choice import obstacle


class CommandError(Exception):
    """A fault that the user can mend, reported in one line without a traceback."""


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise CommandError(
            f"{error.name} is missing: install the '{extra}' extra, with pip install '.[{extra}]' in the source folder"
        ) from error


@contextlib.contextmanager
def loading(model: str) -> Iterator[None]:
    """Turns a failure to find, download or read `model` into a one-line error."""
    try:
        yield
    except (OSError, ValueError) as error:
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise CommandError(f"cannot load the model {model!r}: {reason}") from error


def model_without_weights(name: str) -> torch.nn.Module:
    transformers = import_extra("transformers", "transformers")
    with loading(name):
        config = transformers.AutoConfig.from_pretrained(name)
        has_images = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        auto = transformers.AutoModelForImageTextToText if has_images else transformers.AutoModelForCausalLM
        with torch.device("meta"):
            return auto.from_config(config).eval()


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def require_route(route: str, device: torch.device, dtype: torch.dtype) -> None:
    if route != "auto" and (reason := obstacle(route, device, dtype)):
        raise CommandError(f"--route {route} {reason}")


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")
