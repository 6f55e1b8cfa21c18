"""What the saved model and the resume state share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor

from ..errors import SeqrecError

FORMAT_VERSION = 3


def check_format_version(version: Any, path: Path) -> None:
    if not isinstance(version, int) or version < 1:
        raise SeqrecError(f"{path} is damaged: its format version is {version!r:.40}.")
    if version > FORMAT_VERSION:
        raise SeqrecError(
            f"{path} has format version {version}, and this seqrec reads up to {FORMAT_VERSION}. Upgrade seqrec."
        )


@contextmanager
def report_damage(subject: str) -> Iterator[None]:
    try:
        yield
    except SeqrecError:
        raise
    except PermissionError as error:
        raise SeqrecError(f"{subject} cannot be read: {error}") from error
    except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
        raise SeqrecError(f"{subject} is damaged: {error}") from error


def select_by_prefix(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def unshare_tensors(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """safetensors requires contiguous tensors that do not overlap, as tied weights do."""
    result = {name: tensor.contiguous() for name, tensor in tensors.items()}
    end = 0
    for name, tensor in sorted(result.items(), key=lambda entry: entry[1].data_ptr()):
        if tensor.data_ptr() < end:
            result[name] = tensor.clone()
        end = max(end, tensor.data_ptr() + tensor.nbytes)
    return result
