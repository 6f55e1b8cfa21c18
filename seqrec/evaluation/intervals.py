"""95% confidence intervals over the users of a test set."""

from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

Interval = list[float]  # [low, high], as JSON stores it

Z_95 = NormalDist().inv_cdf(0.975)


def compute_mean(values: NDArray[np.floating]) -> float:
    """Return the mean of the values that are not NaN, or 0 if there is none."""
    defined = values[~np.isnan(values)]
    return float(defined.sum(dtype=np.float64) / max(len(defined), 1))


def compute_mean_interval(metric: str, values: NDArray[np.floating]) -> Interval:
    """For values of 0 and 1, this is the Agresti-Coull interval."""
    bounds = _get_bounds(metric, values)
    return _compute_adjusted_interval(values, bounds, Z_95**2 / 2)


def compute_difference_interval(metric: str, differences: NDArray[np.floating]) -> Interval:
    """For paired values of 0 and 1, this is nearly Agresti and Min's interval."""
    limit = max(map(abs, _get_bounds(metric, differences)))
    return _compute_adjusted_interval(differences, (-limit, limit), 0.5)


def _get_bounds(metric: str, values: NDArray[np.floating]) -> tuple[float, float]:
    """Novelty has no fixed range, so it takes that of `values`."""
    if not metric.startswith("novelty@") or np.isnan(values).all():
        return 0.0, 1.0
    return float(np.nanmin(values)), float(np.nanmax(values))


def _compute_adjusted_interval(values: NDArray[np.floating], bounds: tuple[float, float], weight: float) -> Interval:
    """The normal interval after adding `weight` users at each bound. Without them, few hits make it too narrow."""
    sample = np.append(values[~np.isnan(values)].astype(np.float64), bounds)
    weights = np.ones_like(sample)
    weights[-2:] = weight
    mean = np.average(sample, weights=weights)
    margin = Z_95 * np.sqrt(np.average((sample - mean) ** 2, weights=weights) / weights.sum())
    return np.clip([mean - margin, mean + margin], *bounds).tolist()
