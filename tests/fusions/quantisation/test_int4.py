"""int4: packing, biases, GPTQ, the budget and tied embedding tables."""

import numpy as np
import onnx_ir as ir
import pytest

import fusions
from fusions.calibration.metrics import compute_divergences
from fusions.calibration.output_heads import VOCABULARY_WIDTH
from fusions.shape_inference.analysis import Shapes
from harness.demo.model_builder import ModelBuilder
from tests.fusions.generation.decoders import (
    VOCABULARY_SIZE,
    WIDTH,
    build_decoder,
    make_calibration_feeds,
    make_feed,
)
from tests.fusions.running import apply_and_verify, list_op_types, run_model


def compute_relative_error(expected, actual):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def build_layer(row_count, column_count, op_type="MatMul"):
    builder = ModelBuilder()
    source = builder.add_input("x", np.float32, ["batch", row_count])
    weights, bias = (
        builder.sample_normal(row_count, column_count),
        builder.sample_normal(column_count, std=1),
    )
    weights[:, 0] = 0
    if op_type == "Gemm":
        return builder.build_model(y=builder.op("Gemm", source, weights.T.copy(), bias, transB=1))
    return builder.build_model(y=builder.op("Add", builder.op("MatMul", source, weights), bias))


@pytest.mark.parametrize("op_type", ["MatMul", "Gemm"])
@pytest.mark.parametrize(("row_count", "block_size"), [(64, 64), (96, 32), (75, 16), (7, 128)])
def test_layer_and_bias_become_one_node(op_type, row_count, block_size):
    model = build_layer(row_count, 201, op_type)
    rng = np.random.default_rng(0)
    feeds = [{"x": rng.standard_normal((count, row_count), np.float32)} for count in (1, 9)]
    expected = [run_model(model, feed)["y"] for feed in feeds]
    fusions.apply(model, ["int4"], options={"int4": {"block_size": block_size}})
    assert list_op_types(model) == ["MatMulNBits"]
    for feed, array in zip(feeds, expected, strict=True):
        assert compute_relative_error(array, run_model(model, feed)["y"]) < 0.1
    assert fusions.apply(model, ["int4"])[0].applied == 0


def test_calibration_lowers_the_error_on_correlated_inputs():
    rng = np.random.default_rng(0)
    mixing = rng.standard_normal((8, 64), np.float32)
    *calibration, feed = ({"x": rng.standard_normal((64, 8), np.float32) @ mixing} for _ in "abcd")
    expected, errors = run_model(build_layer(64, 32), feed)["y"], []
    for feeds in ([], calibration):
        model = build_layer(64, 32)
        (report,) = fusions.apply(model, ["int4"], calibration=feeds)
        assert report.sites[0].detail == "4 bits"
        errors.append(compute_relative_error(expected, run_model(model, feed)["y"]))
    assert errors[1] < 0.6 * errors[0]


def test_smaller_budget_gives_more_layers_more_bits():
    feed = make_feed(64)
    expected = run_model(build_decoder(), feed)["logits"].reshape(-1, VOCABULARY_SIZE)
    counts = []
    for budget in (1, 0.01, 0.001, 0):
        model, options = build_decoder(), {"int4": {"budget": budget}}
        (report,) = fusions.apply(
            model, ["int4"], calibration=make_calibration_feeds(), options=options
        )
        actual = run_model(model, feed)["logits"].reshape(-1, VOCABULARY_SIZE)
        assert compute_divergences(expected, actual)[0].mean() <= budget + 1e-6
        counts.append(sum(site.detail.startswith("4 bits") for site in report.sites))
    assert counts[0] == 7 > counts[1] > counts[2] >= counts[3] == 0


def list_float_tables(model):
    tensors = (value.const_value for value in model.graph.initializers.values())
    return [
        t for t in tensors if t.dtype == ir.DataType.FLOAT and t.size == VOCABULARY_SIZE * WIDTH
    ]


@pytest.mark.parametrize("passes", [["int4"], ["smooth-quant", "int4"]])
@pytest.mark.parametrize("block_size", [16, 32, 64])
def test_tied_table_reads_the_codes_of_the_head(passes, block_size):
    model, feed = build_decoder(), make_feed(20)
    expected = run_model(model, feed)["logits"]
    options = {"int4": {"block_size": block_size, "budget": 1}, "smooth-quant": {"alpha": 0.5}}
    fusions.apply(model, passes, calibration=make_calibration_feeds(), options=options)
    assert not list_float_tables(model)
    assert list_op_types(model).count("GatherBlockQuantized") == 1
    assert compute_relative_error(expected, run_model(model, feed)["logits"]) < 0.2


def test_table_stays_if_it_is_excluded_or_differs_from_the_head():
    excluded, untied = build_decoder(), build_decoder()
    lookup = untied.graph.node("embedding")
    table = lookup.inputs[0].const_value.numpy().copy()
    table[5, 3] *= 0.5
    copy = ir.val("table", ir.DataType.FLOAT, table.shape, const_value=ir.tensor(table))
    untied.graph.register_initializer(copy)
    lookup.replace_input_with(0, copy)
    for model, exclude in [(excluded, ["embedding"]), (untied, [])]:
        assert fusions.apply(model, ["int4"], exclude=exclude)[0].applied == 7
        assert len(list_float_tables(model)) == 1


def quantise_wide_decoder(budget, *passes, block_size=32):
    """Quantise only the tied head, which is as wide as a real vocabulary."""
    model = build_decoder(vocabulary_size=VOCABULARY_WIDTH)
    matmuls = [node.name for node in model.graph if node.op_type == "MatMul"]
    reports = fusions.apply(
        model,
        ["int4", *passes],
        calibration=make_calibration_feeds(),
        options={"int4": {"budget": budget, "block_size": block_size}},
        exclude=matmuls[:-1],
    )
    return model, next(site.detail for site in reports[0].sites if site.detail)


@pytest.mark.parametrize("block_size", [32, 64])
def test_vocabulary_head_gets_a_residual_before_8_bits(block_size):
    feed = make_feed(32)
    expected = run_model(build_decoder(vocabulary_size=VOCABULARY_WIDTH), feed)["logits"]
    formats = {1: "4 bits,", 0.02: "4 bits with a residual,", 0.002: "8 bits,"}
    for budget, name in formats.items():
        model, detail = quantise_wide_decoder(budget, block_size=block_size)
        assert detail.startswith(name)
        rows = [array.reshape(64, -1) for array in (expected, run_model(model, feed)["logits"])]
        assert compute_divergences(*rows)[0].mean() <= budget


def test_refined_head_computes_only_the_last_position():
    complete, _ = quantise_wide_decoder(0.02)
    model, detail = quantise_wide_decoder(0.02, "last-token-logits")
    assert "residual" in detail
    assert model.graph.outputs[0].producer().op_type == "ScatterElements"
    top_k = next(node for node in model.graph if node.op_type == "TopK")
    assert Shapes(model).of(top_k.inputs[0])[1] == 1
    for feed in (make_feed(7), make_feed(1, 5)):
        expected = run_model(complete, feed)["logits"][:, -1:]
        np.testing.assert_allclose(run_model(model, feed)["logits"], expected, atol=1e-4)


def test_refined_logits_are_continuous_where_ranks_swap():
    builder, rng = ModelBuilder(), np.random.default_rng(0)
    source = builder.add_input("x", np.float32, ["batch", WIDTH])
    matrix = builder.sample_normal(WIDTH, VOCABULARY_WIDTH, std=0.4)
    model = builder.build_model(y=builder.op("MatMul", source, matrix))
    start, end, *feeds = rng.standard_normal((4, 128, WIDTH), np.float32)
    calibration, options = [{"x": x} for x in feeds], {"int4": {"budget": 0.015}}
    (report,) = fusions.apply(model, ["int4"], calibration=calibration, options=options)
    assert report.sites[0].detail == "4 bits with a residual"
    model.graph[0].attributes.pop("accuracy_level")  # rounding the input is discontinuous too
    inputs = np.linspace(start[0], start[0] + 0.05 * end[0], 200, dtype=np.float32)
    logits = run_model(model, {"x": inputs})["y"]
    top_sets = [set(np.argsort(row)[-128:]) for row in logits[[0, -1]]]
    assert top_sets[0] != top_sets[1]
    assert np.abs(np.diff(logits, axis=0)).max() < 0.01
    assert run_model(model, {"x": inputs[:0]})["y"].shape == (0, VOCABULARY_WIDTH)


def test_merge_projections_keeps_the_values_of_int4_layers():
    model = build_decoder()
    fusions.apply(model, ["int4"], options={"int4": {"block_size": 16}})
    report = apply_and_verify(model, "merge-projections", [make_feed(5), make_feed(1, 4)])
    assert [site.detail for site in report.sites] == ["3 layers"]
