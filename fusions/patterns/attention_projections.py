"""The float32 linear layers that produce the query, key and value of fused attention."""

from dataclasses import dataclass

import onnx_ir as ir

from fusions.graph.consumers import get_optional_input
from fusions.patterns.linear import Linear, match_linear

ATTENTION_BIAS_INDEX = 5  # input index in MultiHeadAttention
PAST_KEY_INDEX = 6
# These mark a Softmax that a later pass decomposed on purpose, so that it is not fused again.
ROW_BY_ROW = "attention over one unpadded row"
HEAD_BY_HEAD = "a matrix-vector product for each query head"
EXTRA_FEATURES_REASON = "it has a cache, a bias or a mask of its own"


@dataclass(frozen=True)
class Projection:
    layer: Linear
    nodes: list[ir.Node]  # the matmul, and the Add of its bias if it has one


def has_extra_features(attention: ir.Node) -> bool:
    """Return True if `attention` is causal, or has more than Q, K, V, a bias and one output."""
    extra_inputs = (
        value
        for index, value in enumerate(attention.inputs)
        if index > 2 and index != ATTENTION_BIAS_INDEX
    )
    is_causal = attention.attributes.get_int("unidirectional")
    return bool(any(extra_inputs) or len(attention.outputs) > 1 or is_causal)


def find_qkv_projections(attention: ir.Node) -> list[Projection]:
    """Return the Q, K and V projections of `attention`, or [] unless all three are linear."""
    matches = [_match_projection(get_optional_input(attention, index)) for index in range(3)]
    return [] if None in matches else [projection for projection in matches if projection]


def _match_projection(value: ir.Value | None) -> Projection | None:
    if value is None or not (producer := value.producer()):
        return None
    for node in (producer, *producer.predecessors()):
        layer = match_linear(node)
        if isinstance(layer, Linear) and layer.get_bias_and_output()[1] is value:
            return Projection(layer, [node] if node is producer else [node, producer])
    return None
