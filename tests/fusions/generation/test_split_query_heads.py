"""split-query-heads keeps every value, and takes the single-token branch only for one token."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import fusions
import harness
from tests.decoders import write_decoder
from tests.fusions.attention_blocks import (
    AttentionVariant,
    attention_variants,
    build_block_model,
    make_block_feeds,
)
from tests.fusions.running import apply_and_verify, list_op_types


def split_heads(variant):
    model = build_block_model(variant)
    fusions.apply(model, ["attention"])
    return model, apply_and_verify(model, "split-query-heads", make_block_feeds(variant))


@pytest.mark.parametrize("kv_heads", [1, 3])
@pytest.mark.parametrize("mask", ["none", "causal", "position"])
def test_grouped_heads_with_a_cache_are_split(kv_heads, mask):
    model, report = split_heads(AttentionVariant(kv_heads, group=2, mask=mask, cache=True))
    assert report.applied == 1
    assert list_op_types(model).count("Softmax") == 1


@given(attention_variants, st.integers(2, 3))
def test_outputs_are_unchanged_for_any_pattern_variant(variant, group):
    split_heads(replace(variant, cache=True, group=group, value_size=variant.head_size))


@pytest.mark.parametrize("variant", [AttentionVariant(cache=True), AttentionVariant(group=2)])
def test_attention_without_groups_or_cache_is_left(variant):
    assert split_heads(variant)[1].applied == 0


def test_prefill_and_decode_run_different_branches(tmp_path):
    passes = ["rotary", "split-query-heads", "causal-attention"]
    settings = {"scenario": "generate", "prompt_tokens": 6, "new_tokens": 3}
    source, target = write_decoder(tmp_path / "decoder.onnx"), tmp_path / "fused.onnx"
    result = harness.fuse(source, target, overrides=harness.Overrides(passes=passes, **settings))
    assert result.outputs.passed, result.outputs.summary
    assert list_op_types(fusions.load(target)).count("TopK") == 2  # one causal schedule
    sides = harness.profile(target, overrides=harness.Overrides(**settings)).sides
    operators = {side.phase: {kernel.name for kernel in side.kernels} for side in sides}
    assert "MultiHeadAttention" in operators["prefill"] - operators["decode"]
    assert "Softmax" in operators["decode"] - operators["prefill"]
