"""A small synthetic log with a known sequential pattern."""

import numpy as np

from .interactions import Interactions

_SHOWS = 12
_EPISODES = 25


def generate_demo_log(users: int = 1200, seed: int = 0) -> Interactions:
    """Each user alternates between two shows, episode by episode. 10% of the events are random episodes.

    The next item depends on the second-to-last item, so neither popularity nor the last item alone predicts it.
    """
    rng = np.random.default_rng(seed)
    histories = {}
    for user in range(users):
        steps = np.arange(rng.integers(8, 25))
        shows = rng.choice(_SHOWS, 2, replace=False)[steps % 2]
        episodes = rng.integers(_EPISODES - 12, size=2)[steps % 2] + steps // 2
        items = np.where(
            rng.random(len(steps)) < 0.1,
            rng.integers(_SHOWS * _EPISODES, size=len(steps)),
            shows * _EPISODES + episodes,
        )
        histories[f"viewer{user}"] = [f"{chr(ord('A') + item // _EPISODES)}{item % _EPISODES + 1}" for item in items]
    return Interactions.from_histories(histories)
