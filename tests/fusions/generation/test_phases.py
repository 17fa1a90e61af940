"""With int8 and int4 together, a prompt runs the int8 graph and a single token the int4 graph."""

import numpy as np

import fusions
from fusions.io.wire_format import LARGE_TENSOR_BYTES
from fusions.targets.target import Target
from tests.fusions.generation.decoders import build_decoder, make_calibration_feeds, make_feed
from tests.fusions.quantisation.graphs import build_qkv_model
from tests.fusions.running import list_op_types, run_model

_SHARED_PASSES = ["attention", "smooth-quant", "last-token-logits", "attention-cache"]


def quantise_decoder(*passes, **arguments):
    model = build_decoder()
    return model, fusions.apply(
        model, [*_SHARED_PASSES, *passes], calibration=make_calibration_feeds(), **arguments
    )


def test_phase_outputs_match_single_format_models():
    (prefill, _), (decode, _) = quantise_decoder("int8"), quantise_decoder("int4")
    model, reports = quantise_decoder("int8", "int4")
    for reference, feed in [
        (prefill, make_feed(9)),
        (prefill, make_feed(2, 5)),
        (decode, make_feed(1, 9)),
    ]:
        expected, actual = run_model(reference, feed), run_model(model, feed)
        assert list(actual) == list(expected)
        for name, array in expected.items():
            np.testing.assert_array_equal(actual[name], array)
    int4 = next(report for report in reports if report.name == "int4")
    assert int4.applied == 7
    assert "MB" in int4.notes[-1]


def test_main_graph_keeps_only_weights_and_shared_constants():
    model, _ = quantise_decoder("int8", "int4")
    branches = [attribute.as_graph() for attribute in model.graph[-1].attributes.values()]
    assert all(branch.initializers for branch in branches)
    for value in model.graph.initializers.values():
        graphs = {node.graph for node in value.consumers()}
        is_shared = graphs.issuperset(branches) or graphs == {model.graph}
        assert is_shared or value.const_value.nbytes >= LARGE_TENSOR_BYTES


def test_model_for_device_is_not_split():
    model, _ = quantise_decoder("int8", "int4", target=Target("WebGpuExecutionProvider"))
    assert "If" not in list_op_types(model)


def test_model_without_cache_is_not_split():
    model = build_qkv_model()
    int8, int4 = fusions.apply(model, ["int8", "int4"])
    assert (int8.applied, int4.applied) == (3, 0)
    assert "If" not in list_op_types(model)
