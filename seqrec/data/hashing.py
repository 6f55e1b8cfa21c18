"""Fixed hashes. Saved models store them, so their values must never change."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray


def mix_bits(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Scramble 64-bit values one to one, with SplitMix64's output function."""
    mixed = np.array(values, dtype=np.uint64)
    mixed += np.uint64(0x9E3779B97F4A7C15)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(multiplier)
    mixed ^= mixed >> np.uint64(31)
    return mixed


def unmix_bits(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Invert `mix_bits`."""
    for shift, multiplier in ((31, 0x94D049BB133111EB), (27, 0xBF58476D1CE4E5B9), (30, 1)):
        values = values ^ (values >> np.uint64(shift)) ^ (values >> np.uint64(2 * shift))
        values = values * np.uint64(pow(multiplier, -1, 2**64))
    return values - np.uint64(0x9E3779B97F4A7C15)


def hash_ids(ids: pa.Array) -> NDArray[np.uint64]:
    """Hash each id's UTF-8 text, so that 7 and "7" agree: mix_bits(sum of mix_bits(256 * position + byte))."""
    text = pa.chunked_array(ids.cast(pa.large_string())).combine_chunks()
    if len(text) == 0:
        return np.zeros(0, np.uint64)
    _, bounds_buffer, bytes_buffer = text.buffers()
    bounds = np.frombuffer(bounds_buffer, np.int64)[text.offset : text.offset + len(text) + 1]
    characters = np.frombuffer(bytes_buffer, np.uint8)[bounds[0] : bounds[-1]]
    bounds = bounds - bounds[0]
    positions = np.arange(len(characters)) - np.repeat(bounds[:-1], np.diff(bounds))
    totals = np.zeros(len(characters) + 1, np.uint64)
    np.cumsum(mix_bits((256 * positions + characters).astype(np.uint64)), out=totals[1:])
    return mix_bits(np.diff(totals[bounds]))
