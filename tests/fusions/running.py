"""Rewriting a generated model and running it in onnxruntime."""

import numpy as np
import onnx_ir as ir
import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

import fusions


def create_session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString(), options)


def run_model(model, feed):
    session = create_session(model)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, feed), strict=True))


def list_op_types(model):
    return [node.op_type for node in model.graph.all_nodes()]


def apply_and_verify(model, name, feeds, tolerance=1e-4, **settings):
    """Apply pass `name`, assert unchanged outputs and idempotence, and return its report."""
    input_names = [value.name for value in model.graph.inputs]
    expected_results = [run_model(model, feed) for feed in feeds]
    report = fusions.apply(model, [name], **settings)[-1]
    assert [value.name for value in model.graph.inputs] == input_names
    for feed, expected in zip(feeds, expected_results, strict=True):
        actual = run_model(model, feed)
        assert list(actual) == list(expected)
        for output, array in expected.items():
            assert actual[output].shape == array.shape
            np.testing.assert_allclose(actual[output], array, rtol=tolerance, atol=tolerance)
    serialised_model = ir.to_proto(model).SerializeToString()
    assert fusions.apply(model, [name], **settings)[-1].applied == 0
    assert ir.to_proto(model).SerializeToString() == serialised_model
    return report


def run_valid_feeds(model, feeds):
    """Return the outputs for each of `feeds`, or None where onnxruntime rejects its sizes."""
    session, results = create_session(model), []
    for feed in feeds:
        try:
            results.append(session.run(None, feed))
        except Fail, InvalidArgument, RuntimeException:
            results.append(None)
    return results
