"""Build one graph for prefill and one for decoding, and combine them in one model.

    outputs = If(sequence length == 1, decode graph, prefill graph)

Both have the same inputs and outputs, so either continues from the other's KV cache.
"""

from collections.abc import Callable, Sequence

import msgspec
import onnx_ir as ir

from fusions.graph.builder import Editor
from fusions.graph.constants import get_constant_tensor
from fusions.inputs import Signature, infer_signature
from fusions.inputs.signature import FreeAxis
from fusions.io.wire_format import LARGE_TENSOR_BYTES
from fusions.pass_api import Pass
from fusions.pass_report import PassReport
from fusions.patterns.runtime_shapes import make_int64_vector
from fusions.targets.target import CPU_PROVIDER


def split_phases(
    passes: Sequence[Pass], signature: Signature, provider: str
) -> tuple[list[Pass], list[Pass]] | None:
    """Return those of `passes` that build the prefill graph, and those that build the decode graph.

    Returns None unless each phase has a lossy pass, `signature` is a decoder's with a KV cache, and
    `provider` is the CPU. On a device, the If would copy tensors to and from the host.
    """
    is_supported = provider == CPU_PROVIDER and find_sequence_axis(signature) is not None
    if not (is_supported and _has_both_phases(passes)):
        return None
    return (
        [fusion for fusion in passes if fusion.phase != "decode"],
        [fusion for fusion in passes if fusion.phase != "prefill"],
    )


def _has_both_phases(passes: Sequence[Pass]) -> bool:
    return {fusion.phase for fusion in passes if fusion.keeps == "quality"} >= {"prefill", "decode"}


def find_sequence_axis(signature: Signature) -> FreeAxis | None:
    """Return the free axis that counts the new tokens, or None if there is no KV cache."""
    axes = (axis for axis in signature.iter_free_axes() if axis.kind == "seq")
    return next(axes, None) if signature.filter_by_role("cache") else None


def apply_by_phase(
    model: ir.Model,
    passes: Sequence[Pass],
    provider: str,
    apply_passes: Callable[[ir.Model, Sequence[Pass]], list[PassReport]],
) -> list[PassReport]:
    """Rewrite `model` through `apply_passes`: once, or once for each phase of `split_phases`.

    Returns one report for each of `passes`. A pass of both phases gives the one with more sites.
    """
    signature = infer_signature(model) if _has_both_phases(passes) else Signature(())
    sequence_axis, phases = find_sequence_axis(signature), split_phases(passes, signature, provider)
    if sequence_axis is None or phases is None:
        return apply_passes(model, passes)
    decode_model = model.clone()
    reports = [*apply_passes(model, phases[0]), *apply_passes(decode_model, phases[1])]
    added_bytes = _merge_graphs(model, decode_model, sequence_axis)
    note = (
        "It runs on single tokens only. Keeping separate weights for prompts and for single tokens "
        f"adds {added_bytes / 1e6:.1f} MB to the file, and at least that much to memory use."
    )
    merged_reports = []
    for fusion in passes:
        report = max((r for r in reports if r.name == fusion.name), key=lambda r: r.applied)
        notes = [note] if (fusion.phase, fusion.keeps) == ("decode", "quality") else []
        merged_reports.append(msgspec.structs.replace(report, notes=[*report.notes, *notes]))
    return merged_reports


def _merge_graphs(model: ir.Model, decode: ir.Model, sequence: FreeAxis) -> int:
    """Make `model` run the graph of `decode` when `sequence` has length 1. `decode` is emptied.

    Returns the bytes of the weights that `decode` adds to `model`.
    """
    graph, edit = model.graph, Editor(model)
    model.opset_imports.update(decode.opset_imports)
    added_bytes = _move_sources(decode.graph, graph, edit)
    for node in decode.graph.all_nodes():
        node.name = edit.make_unique_name(f"decode/{node.name}")
        for value in node.outputs:
            value.name = value.name and edit.make_unique_name(f"decode/{value.name}")
    outputs = [ir.Value(name=v.name, type=v.type, shape=v.shape) for v in graph.outputs]
    branches = {
        "then_branch": _move_nodes(decode.graph, "decode", edit),
        "else_branch": _move_nodes(graph, "prefill", edit),
    }
    _move_small_constants(graph, *branches.values())
    switch = ir.node("If", [None], branches, outputs=outputs, name=edit.make_unique_name("phase"))
    graph.append(switch)
    graph.outputs.extend(outputs)
    build = edit.at(switch)
    tokens = next(value for value in graph.inputs if value.name == sequence.input.name)
    length = build.op("Gather", build.op("Shape", tokens), make_int64_vector(sequence.index))
    switch.replace_input_with(0, build.op("Equal", length, make_int64_vector(1)))
    return added_bytes


def _move_sources(source: ir.Graph, target: ir.Graph, edit: Editor) -> int:
    """Make `source` read the inputs and initializers of `target`. Return the bytes added."""
    for old, new in zip(source.inputs, target.inputs, strict=True):
        old.replace_all_uses_with(new, replace_graph_outputs=True)
    # A clone shares the tensors that no pass has replaced.
    shared = {id(value.const_value): value for value in target.initializers.values()}
    added_bytes = 0
    for value in source.initializers.values():
        if (tensor := value.const_value) is None or value.is_graph_input():
            continue
        if id(tensor) not in shared:
            name = edit.make_unique_name(f"decode/{value.name}")
            shared[id(tensor)] = ir.val(
                name, tensor.dtype, tensor.shape.numpy(), const_value=tensor
            )
            target.register_initializer(shared[id(tensor)])
            added_bytes += tensor.nbytes
        value.replace_all_uses_with(shared[id(tensor)], replace_graph_outputs=True)
    return added_bytes


def _move_nodes(graph: ir.Graph, name: str, edit: Editor) -> ir.Graph:
    """Return a branch with all the nodes and outputs of `graph`."""
    nodes, outputs = list(graph), list(graph.outputs)
    graph.outputs.clear()
    graph.remove(nodes)
    for index, value in enumerate(outputs):
        output_name = edit.make_unique_name(f"{name}/{value.name}")
        if value.producer() is None:  # a branch must compute its own outputs
            nodes.append(ir.node("Identity", [value], name=output_name))
            outputs[index] = nodes[-1].outputs[0]
        outputs[index].name = output_name
    return ir.Graph([], outputs, nodes=nodes, name=name)


def _move_small_constants(graph: ir.Graph, *branches: ir.Graph) -> None:
    """Move each small initializer of `graph` that only one of `branches` reads into that branch.

    On every run, the runtime passes an If all the outer values that either branch reads.
    """
    inputs = {
        branch: {value for node in branch.all_nodes() for value in node.inputs}
        for branch in branches
    }
    for name, value in list(graph.initializers.items()):
        consumers = [branch for branch in branches if value in inputs[branch]]
        tensor = get_constant_tensor(value)
        if len(consumers) == 1 and tensor is not None and tensor.nbytes < LARGE_TENSOR_BYTES:
            consumers[0].register_initializer(graph.initializers.pop(name))
