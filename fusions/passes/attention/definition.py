"""attention: one MultiHeadAttention for each block of scaled dot-product attention.

    Q -> split heads -> scale -.
                                MatMul -> scale -> masks -> Softmax -> NaN guard -.
    K -> split heads -> repeat -'                                                  MatMul -> merge
    V -> split heads -> repeat ---------------------------------------------------'

becomes `MultiHeadAttention(Q, K, V, attention_bias)`. The producers of Q, K and V are unchanged:
projections of any type, rotary embeddings, and the Concat that extends a cache. The query heads
that share a key head are stacked along the sequence, so keys and values are never repeated.

It declines a block if its scores or weights have another consumer, if they pass through any
operation other than a constant scale and masks, or if its Softmax axis is not the key axis.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from fusions.graph.builder import MICROSOFT_DOMAIN
from fusions.pass_api import Context, Declined, Pass, Plan
from fusions.passes.attention.bias import AttentionBias, build_bias, compute_bias_key
from fusions.passes.attention.block import AttentionBlock, match_attention_block
from fusions.passes.attention.bounds import BoundAnalysis
from fusions.passes.attention.dimensions import OperandExtent
from fusions.passes.attention.exact_fill import build_guarded_attention
from fusions.passes.attention.nan_guard import (
    build_output_guard,
    has_normalised_values,
    needs_output_guard,
)
from fusions.passes.attention.old_runtimes import (
    AttentionOptions,
    build_bias_inputs,
    derive_attention_options,
)
from fusions.passes.attention.operands import get_token_layout, prepare_operands
from fusions.patterns.attention_projections import HEAD_BY_HEAD, ROW_BY_ROW
from fusions.patterns.layout import TensorView, convert_layout
from fusions.shape_inference.analysis import Shapes

_FUSED_OP_TYPES = ("Attention", "MultiHeadAttention", "GroupQueryAttention", "QAttention")
_CACHE_OP_TYPES = ("Concat", "Gather", "Identity", "Slice", "Split", "Squeeze")


@dataclass(frozen=True, kw_only=True)
class AttentionPlan(Plan):
    block: AttentionBlock
    biases: dict[tuple[object, ...], AttentionBias | None]  # shared by all the model's blocks
    bounds: BoundAnalysis


def match_attention(context: Context) -> Iterator[AttentionPlan | Declined]:
    """Yield a plan or a decline reason for each attention block in `context`."""
    biases: dict[tuple[object, ...], AttentionBias | None] = {}
    bounds = BoundAnalysis(context.shapes)
    for node in context.nodes("Softmax", *_FUSED_OP_TYPES):
        if node.op_type in _FUSED_OP_TYPES:
            yield Declined(node, f"already fused, as {node.op_type}")
        elif node.doc_string in (ROW_BY_ROW, HEAD_BY_HEAD):
            yield Declined(node, f"already rewritten, as {node.doc_string}")
        elif isinstance(block := match_attention_block(node, context.shapes), str):
            yield Declined(node, block)
        elif block is not None:
            sizes = block.sizes
            kv_detail = f", {sizes.kv_heads} for keys" if sizes.group > 1 else ""
            noun = "heads" if sizes.heads > 1 else "head"
            yield AttentionPlan(
                node=node,
                touches=_list_touched_nodes(block),
                detail=f"{sizes.heads} {noun} of {sizes.head_size}{kv_detail}",
                block=block,
                biases=biases,
                bounds=bounds,
            )


def _list_touched_nodes(block: AttentionBlock) -> list[ir.Node]:
    """Return the nodes of `block` and of its projections. Excluding any one skips the block."""
    views = (*block.query, *block.key, *block.value, *block.output)
    nodes = [node for view in views if (node := view.value.producer())]
    for chain in (block.query, block.key, block.value):
        if (producer := chain[-1].value.producer()) and producer.op_type == "Add":
            nodes += [node for node in producer.predecessors() if node.op_type.startswith("MatMul")]
    return [*block.nodes, *nodes]


def _is_cache(key: ir.Value, shapes: Shapes) -> bool:
    """Return True if `key` is head-major, and is or extends a graph input, as in a decoder step."""
    source: ir.Value | None = key
    while source is not None and (node := source.producer()) and node.op_type in _CACHE_OP_TYPES:
        source = node.inputs[0]
    return source is not None and source.is_graph_input() and len(shapes.of(key) or ()) == 4


def rewrite_attention(plan: AttentionPlan, context: Context) -> None:
    """Replace the attention block of `plan` with a MultiHeadAttention node."""
    block, shapes = plan.block, context.shapes
    sizes, build = block.sizes, context.edit.at(plan.node)
    (query, key, value), scale = prepare_operands(build, block, shapes)
    scale *= block.matmul_scale
    for step in block.steps:
        scale *= step.number if step.kind == "scale" else 1
    if (
        sizes.group == 1
        and scale != 1
        and block.dtype == ir.DataType.FLOAT
        and _is_cache(key, shapes)
    ):
        # For one query, onnxruntime uses its matrix-vector kernel only if the scale is 1. With any
        # other scale, it first copies and transposes all the keys.
        query, scale = build.op("Mul", query, np.float32(scale)), 1.0

    def build_attention(key: ir.Value, value: ir.Value, mask: ir.Value | None) -> ir.Value:
        inputs: list[ir.Value | None] = [query, key, value]
        if mask is not None:
            portable = context.options.portable
            inputs += [
                None,
                None,
                *build_bias_inputs(build, mask, sizes.kv_heads, portable, shapes),
            ]
        return build.op(
            "MultiHeadAttention",
            *inputs,
            domain=MICROSOFT_DOMAIN,
            num_heads=sizes.kv_heads,
            scale=scale,
        )

    guards_output = needs_output_guard(block, plan.bounds, shapes)
    guards_rows = block.has_nan_guard and not guards_output
    if (bias_key := (*compute_bias_key(block, shapes), guards_rows)) not in plan.biases:
        plan.biases[bias_key] = build_bias(build, block, query, key, guards_rows, shapes)
    bias = plan.biases[bias_key]
    if bias and bias.replaced:
        operands, key_axis = (key, value, bias.value), len(shapes.of(key) or ()) - 2
        result = build_guarded_attention(
            build, build_attention, operands, bias.replaced, key_axis, block.dtype
        )
        guards_output = block.has_nan_guard
    else:
        result = build_attention(key, value, bias.value if bias else None)
    if bias and bias.row_factor:
        result = build.op("Mul", result, bias.row_factor)
    if guards_output:
        # Scanning the values costs a second read of the KV cache, and `unpad` cannot analyse it.
        scans_values = not (
            "unpad" in context.following or has_normalised_values(block, plan.bounds)
        )
        result = build_output_guard(build, block, result, value if scans_values else None, shapes)

    output_view = block.output[-1]
    order, _ = get_token_layout(
        block, OperandExtent(sizes.batch, sizes.queries), sizes.value_size, sizes.group
    )
    shape = shapes.of(output_view.value) or ()
    sources = [query, *block.size_sources]
    context.edit.replace(
        output_view.value,
        convert_layout(
            build, TensorView(result, order), output_view.layout, shape, sources, shapes
        ),
    )


ATTENTION = Pass(
    "attention",
    match_attention,
    rewrite_attention,
    options=AttentionOptions,
    runtime_optimizers=("AttentionFusion",),
    selection="default",
    after=("matmul-nbits-bias", "rotary"),
    derive_options=derive_attention_options,
)
