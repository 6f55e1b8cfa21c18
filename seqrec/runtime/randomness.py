"""torch has one random generator per device for all threads, and layers such as dropout can use no other."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_generator_lock = threading.RLock()


@contextmanager
def fork_random_state(device: torch.device) -> Iterator[None]:
    """Lock the global generators against other threads' runs, and restore their state afterwards."""
    with _generator_lock, torch.random.fork_rng([device.index] if device.type == "cuda" else []):
        yield


class PrivateGeneratorMode(TorchFunctionMode):
    """Gives this thread's CPU ops a private generator, so that they need not wait for the lock."""

    def __init__(self) -> None:
        super().__init__()
        self.generator = torch.Generator()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        is_random = "generator" in kwargs or _has_generator_argument(getattr(func, "__name__", ""))
        if is_random and kwargs.get("generator") is None:
            kwargs = kwargs | {"generator": self.generator}
        return func(*args, **kwargs)


@cache
def _has_generator_argument(name: str) -> bool:
    schemas = torch._C._jit_get_schemas_for_operator(f"aten::{name}") if name.isidentifier() else []
    return any(argument.name == "generator" for schema in schemas for argument in schema.arguments)
