"""Uniform draws, Bernoulli trains and subsets from a counter-based generator.

Each draw is a function of (key, presentation, channel, index) alone, so it does not depend on the
batch, the thread or the device.
"""

import math

import numpy as np
from numba import njit

from pinglab.io.kernel_cache import compile_cached

_LOW_WORD = np.uint64(0xFFFFFFFF)
_WORD_BITS = np.uint64(32)


@njit
def compute_philox(key: np.uint64, low: np.uint64, high: np.uint64) -> np.uint64:
    """The first 64 bits of Philox4x32-10 (Salmon et al. 2011) for a 128-bit counter."""
    key0, key1 = key & _LOW_WORD, key >> _WORD_BITS
    word0, word1 = low & _LOW_WORD, low >> _WORD_BITS
    word2, word3 = high & _LOW_WORD, high >> _WORD_BITS
    for _ in range(10):
        product0, product1 = word0 * np.uint64(0xD2511F53), word2 * np.uint64(0xCD9E8D57)
        word0, word1 = (product1 >> _WORD_BITS) ^ word1 ^ key0, product1 & _LOW_WORD
        word2, word3 = (product0 >> _WORD_BITS) ^ word3 ^ key1, product0 & _LOW_WORD
        key0 = (key0 + np.uint64(0x9E3779B9)) & _LOW_WORD
        key1 = (key1 + np.uint64(0xBB67AE85)) & _LOW_WORD
    return word0 | (word1 << _WORD_BITS)


@njit
def sample_uniform(key: np.uint64, presentation: int, channel: int, index: int) -> float:
    """A draw in (0, 1]."""
    counter = np.uint64(index) | (np.uint64(channel) << _WORD_BITS)
    bits = compute_philox(key, counter, np.uint64(presentation))
    return (float(bits >> np.uint64(11)) + 1.0) * 2.0**-53


@compile_cached
def sample_uniforms(
    key: np.uint64, presentations: np.ndarray, channels: np.ndarray, indices: np.ndarray
) -> np.ndarray:
    """One draw for each entry of three arrays of equal length."""
    draws = np.empty(len(indices))
    for entry in range(len(draws)):
        draws[entry] = sample_uniform(key, presentations[entry], channels[entry], indices[entry])
    return draws


@compile_cached
def sample_trains(
    probability: np.ndarray, n_steps: int, key: np.uint64, presentations: np.ndarray
) -> np.ndarray:
    """Unsorted flat indices into [batch, time, channel], given probabilities [batch, channel]."""
    batch, n_channels = probability.shape
    indices = []
    for row in range(batch):
        for channel in range(n_channels):
            if probability[row, channel] == 0:
                continue
            log_no_spike = math.log1p(-probability[row, channel])
            step = -1.0
            for index in range(n_steps):
                # The gap to the next spike is geometric.
                draw = sample_uniform(key, presentations[row], channel, index)
                step += 1 + np.floor(math.log(draw) / log_no_spike)
                if step >= n_steps:
                    break
                indices.append((row * n_steps + int(step)) * n_channels + channel)
    return np.array(indices, dtype=np.int64)


@compile_cached
def advance_trains(
    key: np.uint64, probability: float, presentations: np.ndarray, n_slots: int, cursors: np.ndarray
) -> np.ndarray:
    """Sorted flat indices into the next [batch, `n_slots`] of one train per presentation.

    `cursors` [batch, 2], the next draw's index and the last spike's slot, is updated in place.
    """
    log_no_spike = math.log1p(-probability)
    indices = []
    for row, presentation in enumerate(presentations):
        draw_index, last_slot = cursors[row, 0], cursors[row, 1]
        while True:
            draw = sample_uniform(key, presentation, 0, draw_index)
            gap = 1 + np.floor(math.log(draw) / log_no_spike)
            if gap >= n_slots - last_slot:
                break
            draw_index, last_slot = draw_index + 1, last_slot + int(gap)
            indices.append(row * n_slots + last_slot)
        cursors[row, 0], cursors[row, 1] = draw_index, last_slot - n_slots
    return np.array(indices, dtype=np.int64)


@compile_cached
def sample_subsets(n_subsets: int, size: int, n_candidates: int, key: np.uint64) -> np.ndarray:
    """Rows of `size` distinct integers below `n_candidates`, by Floyd's algorithm."""
    subsets = np.empty((n_subsets, size), np.int64)
    last_row = np.full(n_candidates, -1)
    for row in range(n_subsets):
        for index in range(size):
            highest = n_candidates - size + index
            candidate = math.ceil(sample_uniform(key, row, 0, index) * (highest + 1)) - 1
            subsets[row, index] = highest if last_row[candidate] == row else candidate
            last_row[subsets[row, index]] = row
    return subsets
