"""int4: store the weights of linear layers in blocks of 4-bit integers.

    before   y = x @ W + b                       e = Gather(W', ids)
    after    y = MatMulNBits(x, codes, ..., b)   e = GatherBlockQuantized(codes, ids, ...)

With calibration feeds, GPTQ compensates rounding errors, and the most sensitive layers get 8 bits,
or are declined and stay in float, until the error is within the budget. An embedding table that is
tied to a layer reads that layer's codes.

Before it gets 8 bits, a vocabulary head gets a second 4-bit matrix with its rounding errors. That
residual is read only for the largest logits, which determine the distribution of the next token.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np
import onnx_ir as ir
from threadpoolctl import threadpool_limits

from fusions.calibration.metrics import resolve_metric
from fusions.graph.builder import Builder
from fusions.graph.consumers import get_input
from fusions.pass_api import Context, Declined, Feed, Pass, Plan, derive_quality_options
from fusions.passes.int4.embeddings import TiedLookup, find_tied_lookups, list_table_lookups
from fusions.passes.int4.nodes import build_lookup, build_matmul, store_weights
from fusions.passes.int4.weights import BlockWeights, quantise_blocks
from fusions.patterns.linear import Linear
from fusions.quantisation.gptq import GptqFactors, compute_gptq_factors
from fusions.quantisation.layers import (
    SENSITIVE_REASON,
    QuantisationOptions,
    group_layers,
    is_vocabulary_head,
    sample_inputs,
)
from fusions.quantisation.search import LevelSearch, LevelTable
from fusions.quantisation.sensitivity_model import Replacement, SensitivityModel

_MIN_OPSET = 10
_DAMPING = 0.15
_MIN_RESIDUAL_OPSET = 11
# By (bits, has a residual): the time to decode one token, for each weight, and the relative error.
_FORMATS = {(4, False): (1, 1), (4, True): (1.15, 0.15), (8, False): (1.6, 0.02)}
_FLOAT_FORMAT = (6, 0)
_TARGET_BUDGET_FRACTION = 0.8  # leaves a margin for feeds that calibration did not see


class Int4Options(QuantisationOptions, frozen=True):
    block_size: Literal[16, 32, 64, 128] = 64


@dataclass(frozen=True)
class _Candidate:
    layer: Linear
    lookups: Sequence[TiedLookup]
    weights: Sequence[BlockWeights]  # by level; any further level is float


@dataclass(frozen=True, kw_only=True)
class Int4Plan(Plan):
    layer: Linear
    lookups: Sequence[TiedLookup]
    weights: BlockWeights


def match_int4_layers(context: Context) -> Iterator[Int4Plan | Declined]:
    """Yield a plan, or a decline reason, for each linear layer of `context.model`."""
    is_supported = context.edit.opset >= _MIN_OPSET
    reason = None if is_supported else f"quantising needs opset {_MIN_OPSET} or later"
    groups, declined = group_layers(context, lambda _: reason)
    yield from declined
    with threadpool_limits(1):  # BLAS threads spin between the many small matmuls
        uncalibrated, calibrated, validation_feeds = _quantise_groups(groups, context)
        levels = _select_levels(calibrated, validation_feeds, context) if calibrated else []
    selection = [*((item, 0) for item in uncalibrated), *zip(calibrated, levels, strict=True)]
    for candidate, level in selection:
        if level >= len(candidate.weights):
            yield Declined(candidate.layer.node, SENSITIVE_REASON)
            continue
        weights, lookups = candidate.weights[level], candidate.lookups
        yield Int4Plan(
            node=candidate.layer.node,
            detail=_get_format_name(weights) + ", shared with the embedding table" * bool(lookups),
            layer=candidate.layer,
            lookups=lookups,
            weights=weights,
        )


def _quantise_groups(
    groups: Sequence[Sequence[Linear]], context: Context
) -> tuple[list[_Candidate], list[_Candidate], Iterable[Feed]]:
    """Return the uncalibrated candidates, the calibrated ones, and the feeds to compare them on."""
    statistics, validation_feeds = sample_inputs(context, groups)
    free_lookups = list_table_lookups(context)
    uncalibrated: list[_Candidate] = []
    calibrated: list[_Candidate] = []
    for layers in groups:
        activations = statistics.pop(0)  # frees each sample after use
        factors = compute_gptq_factors(activations.sample, _DAMPING) if activations else None
        for layer in layers:
            lookups = list(find_tied_lookups(layer, free_lookups))
            for lookup in lookups:
                free_lookups.remove(lookup.node)
            weights = _quantise_levels(layer, factors, context)
            (calibrated if factors else uncalibrated).append(_Candidate(layer, lookups, weights))
    return uncalibrated, calibrated, validation_feeds


def _quantise_levels(
    layer: Linear, factors: GptqFactors | None, context: Context
) -> list[BlockWeights]:
    """Return the weights of `layer` in each format, cheapest first. Without `factors`, in one."""
    quantise = partial(
        quantise_blocks,
        layer.read_weights(),
        block_size=context.options.block_size,
        factors=factors,
    )
    if factors is None:
        return [quantise(8 if is_vocabulary_head(layer) else 4)]
    if is_vocabulary_head(layer) and context.edit.opset >= _MIN_RESIDUAL_OPSET:
        refined = quantise(4, has_residual=True)
        return [replace(refined, residual=None), refined, quantise(8)]
    return [quantise(4), quantise(8)]


def _get_format_name(weights: BlockWeights) -> str:
    return f"{weights.bits} bits{' with a residual' if weights.residual else ''}"


def _select_levels(
    candidates: Sequence[_Candidate], feeds: Iterable[Feed], context: Context
) -> list[int]:
    options: Int4Options = context.options
    replacements = [
        [list(_list_replacements(candidate, weights)) for weights in candidate.weights]
        for candidate in candidates
    ]
    metric = resolve_metric(options.metric, options.budget)
    sizes = np.array(
        [candidate.layer.row_count * candidate.layer.column_count for candidate in candidates]
    )
    estimates = np.tile(np.array(_FLOAT_FORMAT, float), (len(sizes), len(_FORMATS) + 1, 1))
    for row, candidate in zip(estimates, candidates, strict=True):
        for level, weights in enumerate(candidate.weights):
            row[level] = _FORMATS[weights.bits, weights.residual is not None]
    table = LevelTable(
        costs=sizes[:, None] * estimates[..., 0],
        relative_errors=estimates[..., 1],
        probe_level=0,
        error_priors=np.ones(len(sizes)),  # the relative error of 4 bits does not depend on size
    )
    model = SensitivityModel(context.model, replacements, feeds, metric)
    search = LevelSearch(model, table, options.budget)
    search.upgrade_until(options.budget, _TARGET_BUDGET_FRACTION)
    search.revert_overshoot(_TARGET_BUDGET_FRACTION)
    fraction = search.measure_budget_fraction()
    context.notes.append(f"On calibration feeds, int4 uses {fraction:.0%} of the error budget.")
    return search.levels.tolist()


def _list_replacements(candidate: _Candidate, weights: BlockWeights) -> Iterator[Replacement]:
    bias, output = candidate.layer.get_bias_and_output()

    def build_layer(build: Builder, source: ir.Value) -> ir.Value:
        return build_matmul(build, source, store_weights(build, weights), bias)

    def replace_lookup(lookup: TiedLookup) -> Replacement:
        return Replacement(
            lookup.node,
            1,
            lookup.node.outputs[0],
            lambda build, indices: build_lookup(
                build, indices, store_weights(build, weights), lookup.channel_factors
            ),
        )

    yield Replacement(candidate.layer.node, 0, output, build_layer)
    yield from map(replace_lookup, candidate.lookups)


def rewrite_int4_layer(plan: Int4Plan, context: Context) -> None:
    """Replace the layer of `plan`, and the lookups in its tied table, through `context.edit`."""
    build = context.edit.at(plan.node)
    stored = store_weights(build, plan.weights)
    bias, output = plan.layer.get_bias_and_output(excluded_nodes=context.excluded)
    context.edit.replace(output, build_matmul(build, plan.layer.input, stored, bias))
    for lookup in plan.lookups:
        build, indices = context.edit.at(lookup.node), get_input(lookup.node, 1)
        rows = build_lookup(build, indices, stored, lookup.channel_factors)
        context.edit.replace(lookup.node.outputs[0], rows)


INT4 = Pass(
    "int4",
    match_int4_layers,
    rewrite_int4_layer,
    "quality",
    Int4Options,
    after=("smooth-quant", "int8"),
    before=("tanh-gelu",),
    derive_options=derive_quality_options,
    phase="decode",
)
