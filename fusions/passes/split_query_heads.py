"""split-query-heads: decode one token with a matrix-vector product for each query head.

    before   Q -> stack each key head's queries -> MultiHeadAttention -> unstack
    after    If(one new token, Softmax(q K' + bias) V for each query head, the original nodes)

The fused operator runs in parallel over key heads only, so with few of them it leaves threads idle.
On one thread the If costs more than the products save, so `tune` decides.

It takes float32 attention with grouped heads whose keys extend a KV cache, and declines if other
operators come between the attention node and the unstacking.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from fusions.graph.builder import MICROSOFT_DOMAIN, Builder
from fusions.graph.consumers import get_input, get_optional_input, get_sole_consumer
from fusions.graph.subgraphs import build_if
from fusions.pass_api import Context, Declined, Pass, Plan
from fusions.patterns.attention_projections import (
    ATTENTION_BIAS_INDEX,
    HEAD_BY_HEAD,
    has_extra_features,
)
from fusions.patterns.layout import (
    Layout,
    TensorView,
    convert_layout,
    make_layout,
    trace_downstream,
    trace_upstream,
)
from fusions.patterns.runtime_shapes import make_int64_vector
from fusions.shape_inference.analysis import Dim, Shapes
from fusions.shape_inference.dims import try_divide

_SINGLE_TOKEN_ROLES = ["batch", "head", "group", "channel"]


@dataclass(frozen=True)
class _Sizes:
    batch: Dim
    seq: Dim
    kv_heads: int
    group: int
    head_size: int

    @property
    def stacked_layout(self) -> Layout:
        return make_layout(
            batch=self.batch,
            group=self.group,
            seq=self.seq,
            head=self.kv_heads,
            channel=self.head_size,
        )

    @property
    def width(self) -> int:
        return self.kv_heads * self.group * self.head_size


@dataclass(frozen=True, kw_only=True)
class SplitHeadsPlan(Plan):
    sizes: _Sizes
    caches: tuple[ir.Node, ir.Node]  # the Concat nodes that extend the keys and the values
    query: TensorView  # before stacking
    output: TensorView  # after unstacking
    guard: ir.Node | None  # the NaN guard between the attention node and the unstacking
    conditions: dict[tuple[ir.Graph, Dim], ir.Value]  # by sequence length; shared by all plans


def match_grouped_attention(context: Context) -> Iterator[SplitHeadsPlan | Declined]:
    """Yield a plan or a decline reason for each MultiHeadAttention with stacked query heads."""
    shapes, sites = context.shapes, list[SplitHeadsPlan | Declined]()
    conditions: dict[tuple[ir.Graph, Dim], ir.Value] = {}
    for node in context.nodes("MultiHeadAttention"):
        keys, values = (_find_cache(node, index, shapes) for index in (1, 2))
        if not (keys and values and (sizes := _infer_sizes(node, keys, values, shapes))):
            continue
        consumer = get_sole_consumer(node.outputs[0])
        guard = consumer if consumer and consumer.op_type == "ThresholdedRelu" else None
        stacked_query, stacked_output = (
            TensorView(value, sizes.stacked_layout)
            for value in (get_input(node, 0), (guard or node).outputs[0])
        )
        queries = trace_upstream(stacked_query, shapes, through_scales=False)
        outputs = [
            view
            for view in trace_downstream(stacked_output, shapes)
            if shapes.of(view.value) == (sizes.batch, sizes.seq, sizes.width)
        ]
        query, output = (
            next(filter(_is_head_major, reversed(views)), None) for views in (queries, outputs)
        )
        if query is None or output is None:
            sites.append(Declined(node, "its heads are not stacked and unstacked right beside it"))
            continue
        sites.append(
            SplitHeadsPlan(
                node=node,
                sizes=sizes,
                caches=(keys, values),
                query=query,
                output=output,
                guard=guard,
                conditions=conditions,
            )
        )
    yield from sites


def _find_cache(node: ir.Node, input_index: int, shapes: Shapes) -> ir.Node | None:
    """Return the Concat whose `[batch, heads, keys, size]` output is that input of `node`."""
    operand = get_optional_input(node, input_index)
    source = operand and operand.producer()
    if source and source.op_type == "Reshape":  # attention drops the axis of a single key head
        source = get_input(source, 0).producer()
    if not source or source.op_type != "Concat" or source.graph is not node.graph:
        return None
    match shapes.of(source.outputs[0]):
        case (batch, 1, length, size) if shapes.of(operand) == (batch, length, size):
            return source
    return source if source.outputs[0] is operand else None


def _infer_sizes(node: ir.Node, keys: ir.Node, values: ir.Node, shapes: Shapes) -> _Sizes | None:
    """Return the sizes of `node`, or None unless it has several query rows for each new key."""
    if has_extra_features(node) or shapes.dtype(node.inputs[0]) != ir.DataType.FLOAT:
        return None
    match [shapes.of(value) for value in (node.inputs[0], keys.inputs[-1], values.outputs[0])]:
        case (batch, rows, _), (_, int(kv_heads), seq, int(size)), (_, _, _, value_size):
            group = try_divide(rows, seq)
            if isinstance(group, int) and group > 1 and value_size == size:
                return _Sizes(batch, seq, kv_heads, group, size)
    return None


def _is_head_major(view: TensorView) -> bool:
    """Return True if, for one token, `view` has the query heads of each key head together."""
    roles = [axis.role for axis in view.layout if axis.role != "seq"]
    return roles == sorted(roles, key=_SINGLE_TOKEN_ROLES.index)


def rewrite_grouped_attention(plan: SplitHeadsPlan, context: Context) -> None:
    """Replace the nodes from `plan.query` to `plan.output` with an If on the sequence length."""
    node, sizes, shapes, build = plan.node, plan.sizes, context.shapes, context.edit.at(plan.node)
    if (build.graph, sizes.seq) not in plan.conditions:
        length = build.op("Gather", build.op("Shape", plan.caches[0].inputs[-1]), np.int64(2))
        plan.conditions[build.graph, sizes.seq] = build.op("Equal", length, np.int64(1))

    def build_original(builder: Builder) -> ir.Value:
        sources, shape = [plan.query.value], shapes.of(node.inputs[0]) or ()
        query = convert_layout(builder, plan.query, sizes.stacked_layout, shape, sources, shapes)
        inputs = query, *node.inputs[1:]
        result = builder.op(node.op_type, *inputs, domain=node.domain, **node.attributes)
        view, shape = TensorView(result, sizes.stacked_layout), shapes.of(plan.output.value) or ()
        return convert_layout(builder, view, plan.output.layout, shape, sources, shapes)

    result = build_if(
        build,
        ir.DataType.FLOAT,
        plan.conditions[build.graph, sizes.seq],
        lambda builder: _build_products(builder, plan),
        build_original,
    )
    result.dtype, result.shape = ir.DataType.FLOAT, plan.output.value.shape
    if plan.guard:
        result = build.op(
            plan.guard.op_type, result, domain=plan.guard.domain, **plan.guard.attributes
        )
    context.edit.replace(plan.output.value, result)


def _build_products(build: Builder, plan: SplitHeadsPlan) -> ir.Value:
    node, sizes, op = plan.node, plan.sizes, build.op
    # onnxruntime uses its matrix-vector kernel only with a scale of 1, and would fold a Mul that
    # came right before the matmul into that scale.
    scale = node.attributes.get_float("scale") or sizes.head_size**-0.5
    shape = make_int64_vector(-1, sizes.kv_heads, sizes.group, 1, sizes.head_size)
    query = op("Reshape", op("Mul", plan.query.value, np.float32(scale)), shape)
    key, value = (build.add_op_with_axes("Unsqueeze", c.outputs[0], [2]) for c in plan.caches)
    scores = op("FusedMatMul", query, key, domain=MICROSOFT_DOMAIN, transB=1)
    if bias := get_optional_input(node, ATTENTION_BIAS_INDEX):
        scores = op("Add", scores, build.add_op_with_axes("Unsqueeze", bias, [3]))
    softmax = build.add_node("Softmax", scores, axis=4)
    softmax.doc_string = HEAD_BY_HEAD  # stops the attention pass from fusing it again
    result = op("MatMul", softmax.outputs[0], value)
    return op("Reshape", result, make_int64_vector(-1, 1, sizes.width))


SPLIT_QUERY_HEADS = Pass(
    "split-query-heads",
    match_grouped_attention,
    rewrite_grouped_attention,
    requires=("attention",),
    selection="tune",
    after=("int8", "int4", "last-token-logits", "unpad", "merge-projections"),
    before=("causal-attention", "attention-cache"),
    phase="decode",
    cpu_only_reason="only the CPU kernel runs in parallel over key heads alone",
)
