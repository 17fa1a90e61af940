"""The pass manager: applies passes with their options and exclusions, and builds pass reports."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec
import onnx_ir as ir

from fusions.checkpoints import Checkpoint, Checkpoints
from fusions.errors import (
    InputError,
    UnsupportedModelError,
    make_unknown_name_error,
    wrap_pass_errors,
)
from fusions.graph.builder import Editor
from fusions.graph.consumers import get_node_name
from fusions.graph.inlining import inline_functions
from fusions.graph.opsets import normalize_default_domain
from fusions.io.reading import UNSUPPORTED_REASON
from fusions.pass_api import Context, Feed, JobSettings, Options, Pass
from fusions.pass_execution import run_pass
from fusions.pass_report import PassReport
from fusions.phases import apply_by_phase
from fusions.registry import BUILT_IN, derive_pass_options, resolve_passes
from fusions.shape_inference.analysis import Shapes
from fusions.targets.target import CPU_TARGET, Target


def apply(
    model: ir.Model,
    passes: Iterable[str | Pass] | None = None,
    *,
    exclude: Iterable[str] = (),
    options: Mapping[str, Mapping[str, Any]] | None = None,
    calibration: Sequence[Feed] = (),
    checkpoints: Checkpoints | None = None,
    target: Target = CPU_TARGET,
) -> list[PassReport]:
    """Rewrite `model` in place. Outputs are not verified here; `harness.fuse` does that.

    Args:
        model: The model to rewrite.
        passes: Pass names, `module:NAME` references or Pass objects. None selects the defaults.
        exclude: Names of nodes not to rewrite, with `*` and `?` as wildcards.
        options: The options of each pass, by pass name.
        calibration: Input feeds for the passes that need calibration.
        checkpoints: A dict shared by calls that differ only in `passes` and `options`, which
            lets them reuse calibration results.
        target: Where the model will run, from `query_target`. A site whose rewrite it cannot run
            is declined.

    Returns:
        One report per pass, in execution order, that lists each site as applied or declined.

    Raises:
        InputError: A setting is invalid, or the graph has a cycle.
        UnsupportedModelError: No pass can rewrite `model`.
        PassError: A pass raised any other exception.
    """
    selected = resolve_passes(passes)
    options = derive_pass_options(selected, options or {}, JobSettings(target=target))
    settings = parse_pass_options(selected, options)
    for fusion in selected:
        if fusion.needs_calibration and not calibration:
            raise InputError(
                f"The pass {fusion.name} needs real inputs to calibrate on. Give them with "
                "--calibration NPZ_OR_DIR, or `calibration` in the case."
            )
    if reason := model.meta.get(UNSUPPORTED_REASON):
        raise UnsupportedModelError(reason)
    normalize_default_domain(model)
    if model.functions:
        inline_functions(model)
    try:
        model.graph.sort()
    except ValueError as error:
        raise InputError("The model's graph has a cycle. Export it again.") from error
    exclude_patterns = tuple(exclude)

    def apply_passes(model: ir.Model, selected: Sequence[Pass]) -> list[PassReport]:
        excluded = _find_excluded_nodes(model, exclude_patterns)
        reports: list[PassReport] = []
        for stage in _split_into_stages(selected):
            pass_names = [report.name for report in reports if report.applied]
            pass_names += [fusion.name for fusion in stage]
            key = repr([(name, settings[name]) for name in pass_names])
            if checkpoints and key in checkpoints:
                excluded = checkpoints[key].restore_graph(model)
                reports += checkpoints[key].reports
                continue
            edit, shapes = Editor(model), None
            for fusion in stage:
                following = {
                    other.name: settings[other.name] for other in selected[len(reports) + 1 :]
                }
                shapes = shapes or Shapes(model)
                pass_options = settings[fusion.name]
                context = Context(
                    model,
                    shapes,
                    edit,
                    pass_options,
                    excluded,
                    calibration,
                    following,
                    target=target,
                )
                with wrap_pass_errors(fusion.name):
                    reports.append(run_pass(fusion, context))
                edit, excluded = context.edit, context.excluded
                shapes = None if reports[-1].applied else context.shapes
            if _is_calibration_pass(stage[0]) and checkpoints is not None:
                checkpoints[key] = Checkpoint.from_model(model, reports[-len(stage) :], excluded)
        return reports

    return apply_by_phase(model, selected, target.provider, apply_passes)


def _split_into_stages(passes: Sequence[Pass]) -> list[list[Pass]]:
    """Split `passes` into checkpoint stages.

    A calibrating pass depends on the next lossy pass, so both belong to the same stage.
    """
    stages: list[list[Pass]] = []
    for fusion in passes:
        previous = stages[-1][-1] if stages else None
        if (
            not previous
            or previous.keeps == "quality"
            or _is_calibration_pass(previous) != _is_calibration_pass(fusion)
        ):
            stages.append([])
        stages[-1].append(fusion)
    return stages


def _is_calibration_pass(fusion: Pass) -> bool:
    return fusion.needs_calibration or fusion.keeps == "quality"


def parse_pass_options(
    passes: Sequence[Pass], options: Mapping[str, Mapping[str, Any]]
) -> dict[str, Options]:
    """Return the validated Options of each of `passes`, by name, from the raw `options`.

    Raises InputError for an unknown pass, an unknown option or an invalid value.
    """
    known_names = [*BUILT_IN, *(fusion.name for fusion in passes)]
    for name in options.keys() - set(known_names):
        raise make_unknown_name_error("pass", name, known_names)
    settings = {}
    for fusion in passes:
        raw_options = dict(options.get(fusion.name, {}))
        fields = fusion.options.__struct_encode_fields__
        for key in raw_options.keys() - set(fields):
            raise make_unknown_name_error(f"option of {fusion.name}", key, fields)
        try:
            settings[fusion.name] = msgspec.convert(raw_options, fusion.options, strict=False)
        except msgspec.ValidationError as error:
            raise InputError(f"Invalid option of {fusion.name}: {error}.") from error
    return settings


def _find_excluded_nodes(model: ir.Model, patterns: Iterable[str]) -> frozenset[ir.Node]:
    excluded: set[ir.Node] = set()
    for pattern in patterns:
        # Brackets are common in node names, so they match themselves.
        wildcard = re.compile(re.escape(pattern).replace(r"\*", ".*").replace(r"\?", "."), re.S)
        matches = {
            node for node in model.graph.all_nodes() if wildcard.fullmatch(get_node_name(node))
        }
        if not matches:
            raise make_unknown_name_error(
                "node to exclude", pattern, map(get_node_name, model.graph.all_nodes())
            )
        excluded |= matches
    return frozenset(excluded)
