import pytest

from seqrec.config.profile import LogProfile
from seqrec.pipeline.defaults import choose_batch_tokens, resolve_settings
from seqrec.pipeline.statistics import DatasetStatistics


@pytest.mark.parametrize(
    "event_count, world_size, token_count, rate_factor",
    [
        (1000, 1, 256, 1),
        (1000, 8, 256, 1),
        (200_000, 1, 2000, 1),
        (200_000, 8, 4000, 2**0.5),
        (1_000_000, 1, 4096, 1),
        (2_500_000, 1, 10_000, 1.5625),
        (20_000_000, 1, 16_384, 2),
        (20_000_000, 8, 131_072, 2),
    ],
)
def test_batch_grows_with_event_count_and_world_size(event_count, world_size, token_count, rate_factor):
    assert choose_batch_tokens(event_count, world_size) == pytest.approx((token_count, rate_factor))


def test_explicit_settings_are_not_scaled():
    def resolve_batch_size_and_rate(preset="default", world_size=1, **requested):
        settings = resolve_settings(
            "sasrec", preset, requested, DatasetStatistics(LogProfile(10**5, 3000, 10**8, 0)), world_size
        )
        return settings.batch_size, settings.learning_rate

    assert resolve_batch_size_and_rate() == (82, 0.004) and resolve_batch_size_and_rate(world_size=4) == (328, 0.004)
    assert resolve_batch_size_and_rate(learning_rate=0.01) == (82, 0.01) and resolve_batch_size_and_rate(
        batch_size=64
    ) == (64, 0.002)
    assert resolve_batch_size_and_rate("paper", world_size=4) == (128, 0.001)
