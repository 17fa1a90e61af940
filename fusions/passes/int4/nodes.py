"""The operators that read block-quantised weights."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from fusions.graph.builder import MICROSOFT_DOMAIN, Builder
from fusions.passes.int4.weights import BlockWeights
from fusions.patterns.runtime_shapes import make_int64_vector

_INT8_COMPUTE = 4  # the accuracy_level at which the kernel quantises each block of its input
_REFINED_LOGIT_COUNT = 128
_TAPER_WIDTH = 0.5  # a logit this far above the least refined one gets its whole correction


@dataclass(frozen=True)
class StoredWeights:
    weights: BlockWeights
    codes: ir.Value
    scales: ir.Value
    residual: StoredWeights | None


def store_weights(build: Builder, weights: BlockWeights) -> StoredWeights:
    """Add `weights` and their residual as constants, through `build`."""
    return StoredWeights(
        weights,
        build.add_constant(weights.codes),
        build.add_constant(weights.scales),
        store_weights(build, weights.residual) if weights.residual else None,
    )


def build_matmul(
    build: Builder, source: ir.Value, stored: StoredWeights, bias: np.ndarray | None
) -> ir.Value:
    """Return `source @ weights + bias`. A residual is applied to the largest results only."""
    weights = stored.weights
    result = build.op(
        "MatMulNBits",
        source,
        stored.codes,
        stored.scales,
        *([] if bias is None else [None, None, bias]),
        domain=MICROSOFT_DOMAIN,
        K=weights.row_count,
        N=len(weights.codes),
        bits=weights.bits,
        block_size=weights.block_size,
        accuracy_level=_INT8_COMPUTE,
    )
    return _refine_logits(build, source, result, stored.residual) if stored.residual else result


def _refine_logits(
    build: Builder, source: ir.Value, logits: ir.Value, residual: StoredWeights
) -> ir.Value:
    """Return `logits`, with `source @ residual` added to the largest values of each row.

    The correction tapers to 0 at the least of those, so the result is continuous where two logits
    swap ranks. Otherwise a rounding difference upstream would move a logit by a whole correction.
    """
    op, count = build.op, make_int64_vector(_REFINED_LOGIT_COUNT)
    values, indices = build.add_node("TopK", logits, count, outputs=2, sorted=0).outputs
    columns = _gather_columns(build, indices, residual)
    products = op("MatMul", columns, build.add_op_with_axes("Unsqueeze", source, [-1]))
    margins = op("Sub", values, build.add_op_with_axes("ReduceMin", values, [-1]))
    fractions = op("HardSigmoid", margins, alpha=1 / _TAPER_WIDTH, beta=0.0)
    corrections = op("Mul", build.add_op_with_axes("Squeeze", products, [-1]), fractions)
    return op("ScatterElements", logits, indices, op("Add", values, corrections), axis=-1)


def build_lookup(
    build: Builder, indices: ir.Value, stored: StoredWeights, channel_factors: np.ndarray | None
) -> ir.Value:
    """Return the columns of the weights at `indices`, multiplied by `channel_factors`."""
    columns = _gather_columns(build, indices, stored)
    if stored.residual:
        columns = build.op("Add", columns, _gather_columns(build, indices, stored.residual))
    return columns if channel_factors is None else build.op("Mul", columns, channel_factors)


def _gather_columns(build: Builder, indices: ir.Value, stored: StoredWeights) -> ir.Value:
    weights = stored.weights
    table = build.op("Reshape", stored.codes, make_int64_vector(0, -1))
    # The declared shape gives input inference the range of valid token ids.
    table.dtype = ir.DataType.UINT8
    table.shape = ir.Shape([len(weights.codes), weights.codes[0].size])
    columns = build.op(
        "GatherBlockQuantized",
        table,
        indices,
        stored.scales,
        domain=MICROSOFT_DOMAIN,
        bits=weights.bits,
        block_size=weights.block_size,
        gather_axis=0,
        quantize_axis=1,
    )
    if weights.row_count % weights.block_size == 0:
        return columns
    bounds = (make_int64_vector(bound) for bound in (0, weights.row_count, -1))
    return build.op("Slice", columns, *bounds)
