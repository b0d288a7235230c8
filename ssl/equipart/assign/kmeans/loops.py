"""The inner loops of `CpuSearch`, compiled by Numba. As array operations they would take longer than the products.

The casts to int32 keep Numba from widening, which would halve the vectors.
"""

from typing import NamedTuple

import numpy as np
from numpy import float32, int32, ndarray

from equipart.assign.kmeans.jit import cached_jit, prefetch
from equipart.assign.kmeans.search import TIE
from equipart.assign.kmeans.unit_rows import Located

_WIDTH_STEP = 32
_MIXING_ROUNDS = 3
_WINDOW = 256
_AHEAD = 8  # Rows come from all over memory, so each is asked for this many rows before it is needed.
# Numba vectorises only the maxima of integers. From 16 to 32, the bits of a float32 count in equal steps.
_OFFSET = 24
_BIT = 2.0**-19
_SLACK = 4 * _BIT  # For all rounding in float32, by which cosines may also tie.

# Sums may be reordered. A division may not become a product, so that unit rows are those of `UnitRows`.
_compiled = cached_jit(nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})


class Coded(NamedTuple):
    """Vectors in a form that multiplies quickly. Each row of `codes`, times its step, is within its error of one."""

    codes: ndarray  # [N, D]
    steps: ndarray  # [N]
    errors: ndarray  # [N]
    radius: float  # No vector is longer.


@_compiled
def quantise(rows: Located, centre: ndarray) -> Coded:
    """Unit `rows` less the `centre [D]`, in int8.

    They are rotated first, by rounds of the Hadamard transform. That keeps all products, and spreads the few large
    columns that embeddings have, which would set the step.
    """
    indices, lengths, matrix, positions = rows
    width = len(centre) + -len(centre) % _WIDTH_STEP
    codes, vector = np.empty((len(indices), width), np.int8), np.empty(width, float32)
    steps, errors = np.empty(len(indices), float32), np.empty(len(indices), float32)
    gain, radius = 2 ** (_MIXING_ROUNDS / 2), 0.0
    for row, index in enumerate(indices):
        _prefetch_row(matrix, positions[min(row + _AHEAD, len(indices) - 1)])
        source, length = matrix[positions[row]], _divisor(lengths, index)
        for axis in range(len(centre)):
            vector[axis] = source[axis] / length - centre[axis]
        for axis in range(len(centre), width):
            vector[axis] = 0
        for level in range(1, _MIXING_ROUNDS + 1):
            span = width >> level
            for start in range(0, width, 2 * span):
                left, right = vector[start:], vector[start + span :]
                for axis in range(span):
                    left[axis], right[axis] = left[axis] + right[axis], left[axis] - right[axis]
        largest = int32(0)
        for axis in range(width):
            largest = max(largest, float32(abs(vector[axis])).view(int32))
        step = max(int32(largest).view(float32) / float32(127), float32(1e-12))
        inverse, lost, total = float32(1) / step, float32(0), float32(0)
        for axis in range(width):
            code = np.rint(vector[axis] * inverse)
            codes[row, axis] = int32(code)
            lost += (vector[axis] - code * step) ** 2
            total += vector[axis] ** 2
        steps[row], errors[row] = step / gain, 1.01 * np.sqrt(lost) / gain
        radius = max(radius, 1.01 * np.sqrt(total) / gain)
    return Coded(codes, steps, errors, radius)


@_compiled
def choose(margins: ndarray, drop: float, codes: ndarray, step: int) -> tuple[ndarray, ndarray]:
    """The centroids `[C]` whose `margins [K]` are within `drop` of 0, and their `codes`, padded to a whole `step`."""
    candidates = np.flatnonzero(margins >= -drop)
    chosen = np.zeros((len(candidates) + -len(candidates) % step, codes.shape[1]), codes.dtype)
    for row, centroid in enumerate(candidates):
        for axis in range(codes.shape[1]):
            chosen[row, axis] = codes[centroid, axis]
    return candidates, chosen


@_compiled
def screen(
    products: ndarray,  # [N, at least C], of the codes of the rows and the candidates
    rows: Coded,  # N of them
    centroids: Coded,  # K of them
    biases: ndarray,  # [K], added to the scores
    candidates: ndarray,  # [C]: the centroid of each column, ascending
    floors: ndarray,  # [N], updated
    margins: ndarray,  # [K], updated
) -> tuple[ndarray, ndarray, bool]:
    """Find each row's rivals: the candidates whose scores may reach its floor.

    If `x` and `c` are rounded with the errors `e_x` and `e_c`, `x @ c` is off by at most `|e_x| |c + e_c| + |x| |e_c|`.

    Returns the number of each row's rivals `[N]`, those of all rows in turn, and whether the new margins rule out all
    centroids that are not candidates.
    """
    width = products.shape[1]  # Columns past the candidates score 0, which is far below the offset.
    ceilings, excesses = _aligned_zeros(width).view(int32), _aligned_zeros(width).view(int32)
    steps, lows, highs = _aligned_zeros(width), _aligned_zeros(width), _aligned_zeros(width)
    reach = centroids.radius
    for column, centroid in enumerate(candidates):
        error = rows.radius * centroids.errors[centroid] + _SLACK
        lows[column], highs[column] = _OFFSET + biases[centroid] - error, _OFFSET + biases[centroid] + error
        excesses[column], steps[column] = -(2**31), centroids.steps[centroid]
        reach = max(reach, centroids.radius + centroids.errors[centroid])
    counts, rivals = np.empty(len(products), int32), np.empty(len(products) * width, int32)
    found, drop = 0, -np.inf
    for row in range(len(products)):
        top, step = int32(0), rows.steps[row]
        for column in range(width):
            score = float32(products[row, column]) * step
            ceilings[column] = float32(score * steps[column] + highs[column]).view(int32)
            top = max(top, float32(score * steps[column] + lows[column]).view(int32))
        error = rows.errors[row] * reach
        floor, threshold = int32(top).view(float32) - error - _OFFSET, int32(top - int32(2 * error / _BIT + 1))
        drop, floors[row] = max(drop, floors[row] - floor), floor
        count = last = int32(0)
        for column in range(width):
            excess = int32(ceilings[column] - threshold)
            excesses[column] = max(excesses[column], excess)
            count = int32(count + int32(excess >= 0))
            last = max(last, int32(column) if excess >= 0 else int32(0))
        counts[row], rivals[found] = count, candidates[last]
        for rival in range(found + 1, found + count):
            stop, last = int(last), int32(-1)
            while last < 0:  # The one before. A loop that can end early is not vectorised, so it looks at a window.
                for column in range(max(0, stop - _WINDOW), stop):
                    last = max(last, int32(column) if ceilings[np.uint32(column)] >= threshold else int32(-1))
                stop -= _WINDOW
            rivals[rival] = candidates[last]
        found += int(count)
    is_complete, column = True, 0
    for centroid in range(len(margins)):
        if column < len(candidates) and candidates[column] == centroid:
            margins[centroid] = excesses[column] * _BIT
            column += 1
        else:
            margins[centroid] += drop
            is_complete &= margins[centroid] < 0
    return counts, rivals[:found], is_complete


@_compiled
def decide(rows: Located, counts: ndarray, rivals: ndarray, centroids: ndarray, labels: ndarray) -> None:
    """Write each row's nearest rival to `labels [all rows]`, by cosines that are summed in float64, then rounded."""
    indices, lengths, matrix, positions = rows
    unit, rounded = np.empty(matrix.shape[1], matrix.dtype), np.empty(1, matrix.dtype)
    stop = 0
    for row, index in enumerate(indices):
        start, stop = stop, stop + counts[row]
        labels[index] = rivals[start] if lengths[index] > 0 else 0
        if row + _AHEAD < len(indices) and counts[row + _AHEAD] > 1:
            _prefetch_row(matrix, positions[row + _AHEAD])
        if counts[row] == 1 or lengths[index] == 0:
            continue
        source, length = matrix[positions[row]], _divisor(lengths, index)
        for axis in range(len(unit)):
            unit[axis] = source[axis] / length
        best = -np.inf
        for rival in range(start, stop):  # From the last centroid to the first, which wins a tie.
            centroid, cosine = rivals[rival], 0.0
            for axis in range(len(unit)):
                cosine += np.float64(unit[axis]) * np.float64(centroids[centroid, axis])
            rounded[0] = cosine
            if best - rounded[0] <= TIE:
                best, labels[index] = max(best, rounded[0]), centroid


@_compiled
def move(sums: ndarray, old: ndarray, new: ndarray, rows: Located, is_own: ndarray) -> None:
    """Move unit `rows`, in order, from the `sums [K, D]` of their `old` clusters (or -1) to those of their `new` ones.

    Only the sums that `is_own [K]` marks are updated.
    """
    indices, lengths, matrix, positions = rows
    for row, index in enumerate(indices):
        later = min(row + _AHEAD, len(indices) - 1)
        if is_own[new[indices[later]]] or (old[indices[later]] >= 0 and is_own[old[indices[later]]]):
            _prefetch_row(matrix, positions[later])
        source, length = matrix[positions[row]], _divisor(lengths, index)
        for cluster, sign in (old[index], -1.0), (new[index], 1.0):
            if cluster >= 0 and is_own[cluster]:
                for axis in range(len(source)):
                    sums[cluster, axis] += sign * np.float64(source[axis] / length)


@_compiled
def _aligned_zeros(size: int) -> ndarray:
    """In float32, from the start of a cache line, so that no vector is read from two."""
    zeros = np.zeros(size + 16, float32)
    start = -np.int64(zeros.ctypes.data) % 64 // 4
    return zeros[start : start + size]


@_compiled
def _prefetch_row(matrix: ndarray, position: int) -> None:
    start = matrix.ctypes.data + position * matrix.strides[0]
    for offset in range(0, matrix.strides[0] + 63, 64):
        prefetch(start + offset)  # type: ignore[call-arg]


@_compiled
def _divisor(lengths: ndarray, index: int) -> float:
    return max(lengths[index], np.finfo(lengths.dtype).tiny)
