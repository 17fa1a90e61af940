"""causal-attention: skip the masked keys of causal attention on long prompts.

    before   y = MultiHeadAttention(Q, K, V, bias)
    after    y[rows_i] = MultiHeadAttention(Q[rows_i], K[:end_i], V[:end_i], bias[rows_i, :end_i])

The queries are sorted by their last visible key and split into chunks, and each chunk reads only
the keys that one of its queries can see. Rows and ends are computed from the bias at run time, once
for all layers, so every mask gives the original's values. An If runs the original node when there
are few queries or little to skip.

It declines attention whose bias is the same for all queries, or that has other masks or a cache as
inputs.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import onnx_ir as ir

from fusions.graph.builder import Builder
from fusions.graph.consumers import get_input, get_optional_input
from fusions.graph.subgraphs import build_if
from fusions.pass_api import Context, Declined, Pass, Plan
from fusions.patterns.attention_projections import (
    ATTENTION_BIAS_INDEX,
    EXTRA_FEATURES_REASON,
    has_extra_features,
)
from fusions.patterns.runtime_shapes import make_int64_vector

_CHUNK_COUNT = 6
_MIN_QUERY_COUNT = 256
_MAX_VISIBLE_FRACTION = 0.7  # of the scores; above it, the copies cost what the chunks save
_HIDING_BIAS_GAP = 1e15  # no attention score makes up for a bias this much lower
_MIN_OPSET = 11
_CHUNKED_KEY = "fusebench.chunked"  # node metadata, so that a second run leaves the node alone


@dataclass(frozen=True)
class _Chunk:
    rows: ir.Value  # the indices of its queries
    key_end: ir.Value  # [1]
    bias: ir.Value


@dataclass(frozen=True)
class _Schedule:
    is_chunked: ir.Value
    chunks: Sequence[_Chunk]
    inverse_order: ir.Value  # for each query, its row in the concatenated results of the chunks


@dataclass(frozen=True, kw_only=True)
class ChunkPlan(Plan):
    key_axis: int
    schedules: dict[tuple[ir.Graph, ir.Value], _Schedule]  # by bias; shared by all plans


def match_attention(context: Context) -> Iterator[ChunkPlan | Declined]:
    """Yield a plan, or a decline reason, for each MultiHeadAttention of `context.model`."""
    schedules: dict[tuple[ir.Graph, ir.Value], _Schedule] = {}
    sites: list[ChunkPlan | Declined] = []
    for node in context.nodes("MultiHeadAttention"):
        if reason := _find_decline_reason(node, context):
            sites.append(Declined(node, reason))
        else:
            key_rank = len(context.shapes.of(node.inputs[1]) or ())
            sites.append(ChunkPlan(node=node, key_axis=key_rank - 2, schedules=schedules))
    yield from sites


def _find_decline_reason(node: ir.Node, context: Context) -> str | None:
    shapes, bias = context.shapes, get_optional_input(node, ATTENTION_BIAS_INDEX)
    if _CHUNKED_KEY in node.metadata_props:
        return "it is split into chunks already"
    if has_extra_features(node):
        return EXTRA_FEATURES_REASON
    if bias is None or not _is_query_dependent(bias, context):
        return "its mask is the same for all queries"
    query, key = (shapes.of(get_optional_input(node, index)) or () for index in (0, 1))
    if len(query) != 3 or len(key) not in (3, 4) or shapes.dtype(bias) != ir.DataType.FLOAT:
        return "its inputs are not float32 tensors of known rank"
    if isinstance(query[1], int) and query[1] < _MIN_QUERY_COUNT:
        return f"it has fewer than {_MIN_QUERY_COUNT} queries"
    return f"it needs opset {_MIN_OPSET} or later" if context.edit.opset < _MIN_OPSET else None


def _is_query_dependent(bias: ir.Value, context: Context) -> bool:
    while (node := bias.producer()) and node.op_type in ("Expand", "Tile"):
        bias = get_input(node, 0)
    shape = context.shapes.of(bias)
    return shape is None or shape[-2:-1] not in ((), (1,))


def rewrite_attention(plan: ChunkPlan, context: Context) -> None:
    """Replace the node of `plan` with an If between its chunked and its original form."""
    node, build = plan.node, context.edit.at(plan.node)
    query, key, value, bias = (get_input(node, index) for index in (0, 1, 2, ATTENTION_BIAS_INDEX))
    # In the graph of the bias, one schedule also serves attention nodes in different branches.
    outer = context.edit.at(bias.producer() or node)
    if (outer.graph, bias) not in plan.schedules:
        plan.schedules[outer.graph, bias] = _build_schedule(outer, bias)
    schedule = plan.schedules[outer.graph, bias]

    def add_attention(
        builder: Builder, inputs: Sequence[ir.Value], chunk_bias: ir.Value
    ) -> ir.Value:
        operands = [*inputs, None, None, chunk_bias, *node.inputs[ATTENTION_BIAS_INDEX + 1 :]]
        attention = builder.add_node(node.op_type, *operands, domain=node.domain)
        attention.attributes.update(node.attributes)
        attention.metadata_props[_CHUNKED_KEY] = "true"
        return attention.outputs[0]

    def build_chunks(builder: Builder) -> ir.Value:
        zero, axis = (builder.add_constant(make_int64_vector(n)) for n in (0, plan.key_axis))
        results = []
        for chunk in schedule.chunks:
            inputs = [builder.op("Gather", query, chunk.rows, axis=1)]
            inputs += [builder.op("Slice", kv, zero, chunk.key_end, axis) for kv in (key, value)]
            results.append(add_attention(builder, inputs, chunk.bias))
        sorted_result = builder.op("Concat", *results, axis=1)
        return builder.op("Gather", sorted_result, schedule.inverse_order, axis=1)

    result = build_if(
        build,
        ir.DataType.FLOAT,
        schedule.is_chunked,
        build_chunks,
        lambda builder: add_attention(builder, [query, key, value], bias),
    )
    context.edit.replace(node.outputs[0], result)


def _build_schedule(build: Builder, bias: ir.Value) -> _Schedule:
    shape = build.op("Shape", bias)
    query_count = build.op("Gather", shape, make_int64_vector(2))
    key_count = build.op("Cast", build.op("Gather", shape, np.int64(3)), to=ir.DataType.FLOAT)
    key_ends = _build_key_ends(build, bias, key_count)
    is_sparse = build.op(
        "Less",
        build.op("ReduceMean", key_ends),
        build.op("Mul", key_count, np.float32(_MAX_VISIBLE_FRACTION)),
    )
    is_long = build.op("Greater", query_count, make_int64_vector(_MIN_QUERY_COUNT - 1))
    sorted_ends, order = build.add_node("TopK", key_ends, query_count, outputs=2, largest=0).outputs
    inverse_order = build.add_node("TopK", order, query_count, outputs=2, largest=0).outputs[1]
    # Element n is the key end of the first n sorted queries, which exists for an empty chunk too.
    prefix_ends = build.op(
        "Concat", make_int64_vector(0), build.op("Cast", sorted_ends, to=ir.DataType.INT64), axis=0
    )
    multiples = build.op("Mul", query_count, np.arange(_CHUNK_COUNT + 1, dtype=np.int64))
    bounds = build.op("Div", multiples, make_int64_vector(_CHUNK_COUNT))
    bound_list = [
        build.op("Gather", bounds, make_int64_vector(index)) for index in range(_CHUNK_COUNT + 1)
    ]
    chunks = []
    for start, end in pairwise(bound_list):
        rows, key_end = build.op("Slice", order, start, end), build.op("Gather", prefix_ends, end)
        chunk_bias = build.op("Gather", bias, rows, axis=2)
        chunk_bias = build.op(
            "Slice", chunk_bias, make_int64_vector(0), key_end, make_int64_vector(3)
        )
        chunks.append(_Chunk(rows, key_end, chunk_bias))
    return _Schedule(build.op("And", is_long, is_sparse), chunks, inverse_order)


def _build_key_ends(build: Builder, bias: ir.Value, key_count: ir.Value) -> ir.Value:
    """Return, as floats, one more than each query's last visible key in any batch item or head."""
    # A key is hidden if its bias is far below the row's maximum, so a fully masked row hides none.
    threshold = build.op(
        "Add", build.add_op_with_axes("ReduceMax", bias, [3]), np.float32(-_HIDING_BIAS_GAP)
    )
    is_visible = build.op("Not", build.op("Less", bias, threshold))
    one = build.add_constant(np.float32(1))
    ends = build.op("Range", one, build.op("Add", key_count, one), one)
    visible_ends = build.op("Mul", build.op("Cast", is_visible, to=ir.DataType.FLOAT), ends)
    row_ends = build.add_op_with_axes("ReduceMax", visible_ends, [3], keepdims=0)
    return build.add_op_with_axes("ReduceMax", row_ends, [0, 1], keepdims=0)


CAUSAL_ATTENTION = Pass(
    "causal-attention",
    match_attention,
    rewrite_attention,
    selection="tune",
    after=("unpad", "pack-int8-attention"),
    before=("attention-cache",),
    phase="prefill",
)
