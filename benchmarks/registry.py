"""Lists every timed case. To add a suite, write a module with `generate_cases(options)` and put it in `_SUITES`."""

from collections.abc import Iterator
from typing import NamedTuple

from .case import Case, Options
from .end_to_end import daily_loop, serving, training
from .ops import accelerate, attention, biased_attention, cached_attention, layers, losses, ranking

_SUITES = (
    attention,
    biased_attention,
    cached_attention,
    accelerate,
    layers,
    losses,
    ranking,
    training,
    serving,
    daily_loop,
)
# These synchronize with the host, so a CUDA graph cannot capture them.
_EAGER_ONLY_PREFIXES = ("Liger", "Cut Cross-Entropy")


class Entry(NamedTuple):
    """One implementation of one case, in one mode: "eager", or "graph" for the replay of a CUDA graph."""

    suite: str
    case: Case
    implementation: str
    mode: str

    @property
    def test_id(self) -> str:
        return ": ".join((self.suite, self.case.group, self.case.shape, self.implementation, self.mode))


def generate_entries(options: Options) -> Iterator[Entry]:
    for module in _SUITES:
        suite = module.__name__.rpartition(".")[2]
        for case in module.generate_cases(options):
            for name in case.implementations:
                yield Entry(suite, case, name, "eager")
                if options.is_gpu and case.graphable and not name.startswith(_EAGER_ONLY_PREFIXES):
                    yield Entry(suite, case, name, "graph")
