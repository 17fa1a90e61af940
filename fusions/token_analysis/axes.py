"""Per-operator rules that map an axis of a node's output to the axes of its inputs.

Every rule answers the same backward query: to compute a subset of the positions along one output
axis, along which axis of each input can the same subset be selected? A rule returns None if the
operator mixes positions along that axis.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from fusions.graph.consumers import get_optional_input
from fusions.graph.op_types import RESHAPE_OPS
from fusions.pass_api import Context
from fusions.patterns.attention_projections import ATTENTION_BIAS_INDEX
from fusions.shape_inference.analysis import Dim, Shape
from fusions.shape_inference.data_movement import get_permutation
from fusions.shape_inference.dims import compute_product, try_divide
from fusions.token_analysis.attention_ops import is_attention_block

_MATMUL_OP_TYPES = ("MatMul", "FusedMatMul", "MatMulInteger", "MatMulIntegerToFloat")
COSTLY_OP_TYPES = {*_MATMUL_OP_TYPES, "DynamicQuantizeMatMul", "MatMulNBits", "MatMulBnb4", "Gemm"}
_ELEMENTWISE_OP_TYPES = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Sum", "Mean", "Max", "Min", "Mod", "Neg", "Abs", "Sign"),
    *("Sqrt", "Reciprocal", "Exp", "Log", "Erf", "Sin", "Cos", "Floor", "Ceil", "Round", "Clip"),
    *("Relu", "LeakyRelu", "PRelu", "Elu", "Selu", "Celu", "Softplus", "Softsign", "Mish", "Tanh"),
    "ThresholdedRelu",
    *("Sigmoid", "HardSigmoid", "HardSwish", "Swish", "Gelu", "FastGelu", "BiasGelu", "QuickGelu"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf"),
    *("And", "Or", "Xor", "Not", "Where", "Cast", "Identity", "DynamicQuantizeLinear"),
}


@dataclass(frozen=True)
class AxisPosition:
    """The location of a logical dimension of `size` positions within a tensor.

    A Reshape may merge it with adjacent dimensions. In `[batch*seq, hidden]`, the batch dimension
    is on `axis` 0, and its `stride` along that axis is `seq`.
    """

    axis: int
    size: Dim
    stride: Dim = 1


# One entry per leading input; None for an input that is the same for all positions.
InputPositions = Sequence[AxisPosition | None]


@dataclass(frozen=True)
class AxisQuery:
    """The argument of a rule: a node, its shapes and an axis position of its first output."""

    node: ir.Node
    axis_position: AxisPosition
    output_shape: Shape
    input_shapes: Sequence[Shape]  # an absent input is a scalar
    context: Context

    def move_to_axis(self, axis: int) -> AxisPosition:
        """Return the queried axis position, moved to `axis`."""
        return replace(self.axis_position, axis=axis)

    def get_axis(self, default: int) -> int:
        """Return the node's `axis` attribute, or `default`, as a non-negative index."""
        return self.node.attributes.get_int("axis", default) % len(self.input_shapes[0])

    def get_axes(self, input_index: int) -> list[int] | None:
        """Return the static `axes` attribute or input as non-negative indices, or None."""
        axes = self.node.attributes.get_ints("axes") or self.context.shapes.get_int_elements(
            get_optional_input(self.node, input_index)
        )
        static_axes = [
            axis % len(self.input_shapes[0]) for axis in axes or () if isinstance(axis, int)
        ]
        return static_axes if axes and len(static_axes) == len(axes) else None


_Rule = Callable[[AxisQuery], InputPositions | None]
_RULES: dict[str, _Rule] = {}


def map_axis_to_inputs(
    node: ir.Node, axis_position: AxisPosition, context: Context
) -> InputPositions | None:
    """Return, for each input of `node`, the location of `axis_position` of its first output.

    An entry is None for an input that is the same for all positions. The result is None if `node`
    mixes positions, has no rule, or has a shape that `context` could not infer.
    """
    rule = _RULES.get(node.op_type) if node.domain in ("", "com.microsoft") else None
    output_shape = context.shapes.of(node.outputs[0])
    input_shapes = [() if value is None else context.shapes.of(value) for value in node.inputs]
    known_shapes = [shape for shape in input_shapes if shape is not None]
    if rule is None or output_shape is None or len(known_shapes) < len(input_shapes):
        return None
    input_positions = rule(AxisQuery(node, axis_position, output_shape, known_shapes, context))
    return (
        None
        if input_positions is None
        else [*input_positions, *[None] * (len(input_shapes) - len(input_positions))]
    )


def map_axis_to_output(
    node: ir.Node, input_index: int, axis_position: AxisPosition, context: Context
) -> AxisPosition | None:
    """Return the location in `node`'s output of `axis_position` of the input `input_index`.

    Returns None if `node` mixes positions along that axis.
    """
    input_shape = context.shapes.of(node.inputs[input_index]) or ()
    output_shape = context.shapes.of(node.outputs[0]) or ()
    for axis in range(len(output_shape)):
        is_reshape = node.op_type in RESHAPE_OPS
        candidate = (
            _reshape_axis_position(axis_position, input_shape, output_shape)
            if is_reshape
            else replace(axis_position, axis=axis)
        )
        if (
            candidate
            and (input_positions := map_axis_to_inputs(node, candidate, context))
            and input_positions[input_index] == axis_position
        ):
            return candidate
    return None


def get_token_outputs(node: ir.Node) -> Sequence[ir.Value]:
    """Return the outputs of `node` with the first one's token layout: no KV cache or scale."""
    first_only = is_attention_block(node) or node.op_type == "DynamicQuantizeLinear"
    return node.outputs[:1] if first_only else node.outputs


def _register_rule(*op_types: str) -> Callable[[_Rule], _Rule]:
    def register_function(function: _Rule) -> _Rule:
        _RULES.update(dict.fromkeys(op_types, function))
        return function

    return register_function


@_register_rule(*_ELEMENTWISE_OP_TYPES)
def _map_elementwise(query: AxisQuery) -> InputPositions | None:
    return _map_broadcast(query)


def _map_broadcast(query: AxisQuery, input_count: int | None = None) -> InputPositions | None:
    """Map the queried axis to the first `input_count` inputs, which broadcast to the output.

    Without `input_count`, an input's axis may be either 1 or full size at run time. That input
    must then be expanded before positions are selected from it.
    """
    input_positions: list[AxisPosition | None] = []
    size = query.output_shape[query.axis_position.axis]
    can_expand = input_count is None and query.axis_position.size == size
    for shape in query.input_shapes[:input_count]:
        axis = query.axis_position.axis - len(query.output_shape) + len(shape)
        if axis < 0 or shape[axis] == 1:
            input_positions.append(None)
        elif shape[axis] == size or (
            can_expand and query.context.shapes.can_broadcast(shape[axis], size)
        ):
            input_positions.append(query.move_to_axis(axis))
        else:
            return None
    return input_positions


@_register_rule("Expand", "CastLike")
def _map_first_input(query: AxisQuery) -> InputPositions | None:
    return _map_broadcast(query, 1)


@_register_rule("Dropout")
def _map_dropout(query: AxisQuery) -> InputPositions | None:
    training = get_optional_input(query.node, 2)
    return (
        [query.axis_position]
        if training is None or query.context.shapes.scalar(training) == 0
        else None
    )


@_register_rule("LayerNormalization", "SimplifiedLayerNormalization", "RMSNormalization")
@_register_rule("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
def _map_normalization(query: AxisQuery) -> InputPositions | None:
    return _map_broadcast(query) if query.axis_position.axis < query.get_axis(-1) else None


@_register_rule("Softmax", "LogSoftmax", "LpNormalization")
def _map_softmax(query: AxisQuery) -> InputPositions | None:
    # Before opset 13 Softmax normalises over all axes from `axis` on, which defaults to 1.
    default = -1 if query.context.edit.opset >= 13 or query.node.op_type == "LpNormalization" else 1
    return [query.axis_position] if query.axis_position.axis < query.get_axis(default) else None


@_register_rule("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceL2", "ReduceSumSquare")
def _map_reduction(query: AxisQuery) -> InputPositions | None:
    axes = query.get_axes(1)
    return [query.axis_position] if axes and query.axis_position.axis < min(axes) else None


@_register_rule("ArgMax", "ArgMin")
def _map_arg_reduction(query: AxisQuery) -> InputPositions | None:
    return [query.axis_position] if query.axis_position.axis < query.get_axis(0) else None


@_register_rule(*_MATMUL_OP_TYPES, "DynamicQuantizeMatMul")
def _map_matmul(query: AxisQuery) -> InputPositions | None:
    left, right, *scales = query.input_shapes
    flags = ("transA", "transBatchA", "transBatchB")
    if any(map(query.node.attributes.get_int, flags)) or any(len(shape) > 1 for shape in scales):
        return None
    if len(left) < 2 or len(right) < 2:
        return [query.axis_position] if len(right) == 1 else None
    from_end = len(query.output_shape) - query.axis_position.axis
    if from_end > 2:
        return _map_broadcast(query, 2)
    return [query.move_to_axis(len(left) - 2)] if from_end == 2 else None


@_register_rule("MatMulNBits", "MatMulBnb4")
def _map_packed_matmul(query: AxisQuery) -> InputPositions | None:
    return [query.axis_position] if query.axis_position.axis < len(query.output_shape) - 1 else None


@_register_rule("Gemm")
def _map_gemm(query: AxisQuery) -> InputPositions | None:
    if query.axis_position.axis != 0 or query.node.attributes.get_int("transA"):
        return None
    addend = query.input_shapes[2] if len(query.input_shapes) > 2 else ()
    if len(addend) < 2 or addend[0] == 1:
        return [query.axis_position]
    return (
        [query.axis_position, None, query.axis_position]
        if addend[0] == query.output_shape[0]
        else None
    )


@_register_rule("QuantizeLinear", "DequantizeLinear")
def _map_quantize(query: AxisQuery) -> InputPositions | None:
    scale = query.input_shapes[1]
    is_scale_shared = compute_product(scale) == 1 or (
        len(scale) == 1 and query.get_axis(1) != query.axis_position.axis
    )
    return (
        [query.axis_position]
        if is_scale_shared and not query.node.attributes.get_int("block_size")
        else None
    )


@_register_rule("Transpose")
def _map_transpose(query: AxisQuery) -> InputPositions | None:
    return [
        query.move_to_axis(
            get_permutation(query.node, len(query.output_shape))[query.axis_position.axis]
        )
    ]


@_register_rule(*RESHAPE_OPS)
def _map_reshape(query: AxisQuery) -> InputPositions | None:
    if query.node.op_type == "Squeeze" and not query.get_axes(1):
        return None  # it would also remove an axis that is reduced to size 1
    axis_position = _reshape_axis_position(
        query.axis_position, query.output_shape, query.input_shapes[0]
    )
    return [axis_position] if axis_position else None


def _reshape_axis_position(
    axis_position: AxisPosition, old_shape: Shape, new_shape: Shape
) -> AxisPosition | None:
    """Return the location of `axis_position` after a reshape, or None if that splits it."""
    flat_stride = axis_position.stride * compute_product(old_shape[axis_position.axis + 1 :])
    for axis, size in enumerate(new_shape):
        axis_stride = try_divide(flat_stride, compute_product(new_shape[axis + 1 :]))
        if (
            axis_stride is not None
            and try_divide(size, axis_stride * axis_position.size) is not None
        ):
            return AxisPosition(axis, axis_position.size, axis_stride)
    return None


@_register_rule("Concat")
def _map_concat(query: AxisQuery) -> InputPositions | None:
    return (
        [query.axis_position] * len(query.input_shapes)
        if query.axis_position.axis != query.get_axis(0)
        else None
    )


@_register_rule("Split")
def _map_split(query: AxisQuery) -> InputPositions | None:
    return [query.axis_position] if query.axis_position.axis != query.get_axis(0) else None


@_register_rule("Slice")
def _map_slice(query: AxisQuery) -> InputPositions | None:
    axes = query.get_axes(3)
    return [query.axis_position] if axes and query.axis_position.axis not in axes else None


@_register_rule("TopK")
def _map_top_k(query: AxisQuery) -> InputPositions | None:
    return [query.axis_position] if query.axis_position.axis != query.get_axis(-1) else None


@_register_rule("ScatterElements")
def _map_scatter(query: AxisQuery) -> InputPositions | None:
    axis = query.axis_position.axis
    is_aligned = len({shape[axis] for shape in query.input_shapes}) == 1
    return [query.axis_position] * 3 if is_aligned and axis != query.get_axis(0) else None


@_register_rule("GatherBlockQuantized")
def _map_block_gather(query: AxisQuery) -> InputPositions | None:
    is_index_axis = query.axis_position.axis < len(query.input_shapes[1])
    is_row_lookup = query.node.attributes.get_int("gather_axis", 0) == 0
    return [None, query.axis_position] if is_index_axis and is_row_lookup else None


@_register_rule("Gather")
def _map_gather(query: AxisQuery) -> InputPositions | None:
    index_axis, index_rank = (
        query.axis_position.axis - query.get_axis(0),
        len(query.input_shapes[1]),
    )
    if index_axis < 0:
        return [query.axis_position]
    if index_axis < index_rank:
        return [None, query.move_to_axis(index_axis)]
    return [query.move_to_axis(query.axis_position.axis - index_rank + 1)]


@_register_rule("RotaryEmbedding")
def _map_rotary_embedding(query: AxisQuery) -> InputPositions | None:
    """Map either domain's RotaryEmbedding, if it has per-token position ids or angles."""
    token_axes = (0, len(query.output_shape) - 2)
    indices = list_rotary_token_inputs(query.node)
    token_shape = tuple(query.output_shape[axis] for axis in token_axes)
    if query.axis_position.axis not in token_axes or any(
        query.input_shapes[i][:2] != token_shape for i in indices
    ):
        return None
    position = query.move_to_axis(token_axes.index(query.axis_position.axis))
    return [
        query.axis_position,
        *(position if i in indices else None for i in range(1, len(query.input_shapes))),
    ]


def list_rotary_token_inputs(node: ir.Node) -> tuple[int, ...]:
    """Return the indices of a RotaryEmbedding's position ids, or else of its cosines and sines."""
    return (1,) if node.domain else (3,) if get_optional_input(node, 3) else (1, 2)


@_register_rule("MultiHeadAttention")
def _map_attention_queries(query: AxisQuery) -> InputPositions | None:
    """Map the query axis. Queries are independent unless their index determines their mask."""
    key_mask, bias = (
        [*query.input_shapes, *[()] * ATTENTION_BIAS_INDEX][input_index]
        for input_index in (4, ATTENTION_BIAS_INDEX)
    )
    is_causal = query.node.attributes.get_int("unidirectional")
    if query.axis_position.axis != 1 or is_causal or len(key_mask) > 2:
        return None
    # A packed QKV input also contains the keys, and the fourth output has scores for every query.
    if len(query.input_shapes[0]) != 3 or any(output.name for output in query.node.outputs[3:]):
        return None
    if len(bias) != 4 or bias[2] == 1:
        return [query.axis_position]
    return (
        [query.axis_position, None, None, None, None, query.move_to_axis(2)]
        if bias[2] == query.output_shape[1]
        else None
    )
