"""Quantise a matrix in blocks, and pack it as MatMulNBits reads it.

Blocks have no zero point of their own, which would slow the AVX2 kernel. The codes reach one step
further on one side of zero, so a scale's sign is chosen to put the block's largest weight there.
"""

from dataclasses import dataclass

import numpy as np

from fusions.quantisation.gptq import GptqFactors, Grid, round_weights

# Of a block's largest weight. With 16 codes, clipping an outlier can cost less than coarse steps.
_PEAK_FRACTIONS = {4: (1.06, 1.0, 0.95, 0.9, 0.85, 0.8), 8: (1.01,)}
_WEIGHTS_PER_BATCH = 1 << 17  # keeps the search's temporaries in the CPU cache
_MIN_PEAK = 1e-20


@dataclass(frozen=True)
class BlockWeights:
    """A weight is `(code - 2 ** (bits - 1)) * scale`."""

    bits: int
    block_size: int
    row_count: int
    codes: np.ndarray  # [columns, blocks, bytes per block]
    scales: np.ndarray  # [columns, blocks]
    residual: BlockWeights | None = None  # the rounding error, quantised in the same format


def quantise_blocks(
    weights: np.ndarray,
    bits: int,
    block_size: int,
    factors: GptqFactors | None,
    *,
    has_residual: bool = False,
) -> BlockWeights:
    """Return `weights`, `[rows, columns]`, with a scale for each block of rows."""
    row_count, column_count = weights.shape
    grid = _fit_grid(weights, bits, block_size, factors)
    codes = _pad_rows(round_weights(weights, grid, factors), block_size)
    residual = None
    if has_residual:
        errors = weights - _dequantise_blocks(codes, grid)[:row_count]
        residual = quantise_blocks(errors, bits, block_size, None)
    return BlockWeights(
        bits,
        block_size,
        row_count,
        _pack_columns(codes, bits).reshape(column_count, len(grid.scales), -1),
        np.ascontiguousarray(grid.scales.T),
        residual,
    )


def _dequantise_blocks(codes: np.ndarray, grid: Grid) -> np.ndarray:
    blocks: np.ndarray = codes.reshape(len(grid.scales), -1, codes.shape[1]).astype(np.float32)
    blocks -= grid.zero_points[:, None]
    blocks *= grid.scales[:, None]
    return blocks.reshape(codes.shape)


def _fit_grid(weights: np.ndarray, bits: int, block_size: int, factors: GptqFactors | None) -> Grid:
    energy = np.ones(len(weights), np.float32) if factors is None else factors.channel_energy
    importance = _pad_rows((energy + 0.1 * energy.mean())[:, None], block_size)
    importance = importance.reshape(-1, 1, block_size)
    stride = max(1, _WEIGHTS_PER_BATCH // len(weights))
    parts = [
        _search_scales(_pad_rows(weights[:, start : start + stride], block_size), importance, bits)
        for start in range(0, weights.shape[1], stride)
    ]
    scales = np.concatenate(parts, axis=-1)
    return Grid(scales, np.full_like(scales, 2 ** (bits - 1)), block_size, 0, 2**bits - 1)


def _search_scales(weights: np.ndarray, importance: np.ndarray, bits: int) -> np.ndarray:
    """Return the scale with the least weighted error for each block."""
    blocks, min_step = weights.reshape(len(importance), -1, weights.shape[1]), -(2 ** (bits - 1))
    low, high = blocks.min(axis=1), blocks.max(axis=1, initial=_MIN_PEAK)
    peaks = np.where(-low > high, low, high)
    candidates, errors = [], []
    for fraction in _PEAK_FRACTIONS[bits]:
        scales = peaks * (fraction / min_step)
        residuals = blocks / scales[:, None]
        residuals -= np.rint(residuals).clip(min_step, -min_step - 1)
        errors.append((importance @ np.square(residuals))[:, 0] * fraction**2)
        candidates.append(scales)
    return np.asarray(np.choose(np.argmin(errors, axis=0), candidates))


def _pad_rows(matrix: np.ndarray, multiple: int) -> np.ndarray:
    return np.pad(matrix, [(0, -len(matrix) % multiple), (0, 0)])


def _pack_columns(codes: np.ndarray, bits: int) -> np.ndarray:
    """Return a row of bytes for each column. Of two 4-bit codes, the first is the low nibble."""
    return np.ascontiguousarray((codes[::2] | codes[1::2] << 4 if bits == 4 else codes).T)
