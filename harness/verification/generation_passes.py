"""Check a model that returns only its last position, or has a graph for each generation phase.

Neither shows all its computation in one run. So each complete model that it was made from gets the
usual check, at every position, and the written model is then compared with those.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

import fusions
from fusions.inputs import derive_feed
from fusions.inputs.decoding import find_logits_output
from fusions.pass_report import PassReport
from fusions.phases import split_phases
from fusions.registry import BUILT_IN, find_pass
from harness import cache
from harness.artifacts.variants import VariantBuilder
from harness.config import WorkloadSpec
from harness.records.outputs import OutputCheck
from harness.verification.check import check_outputs
from harness.verification.quality import judge_quality
from harness.workload.feeds import load_workload
from harness.workload.signature import read_signature

_PHASE_SIZES = {"Prompts": {"seq": 12, "past": 0}, "Single tokens": {"seq": 1, "past": 11}}
_PHASE_FEED_COUNT = 4


def check_generation_variant(
    builder: VariantBuilder,
    workload: WorkloadSpec,
    reports: Sequence[PassReport],
    model: Path,
    check_variant: Callable[[Sequence[PassReport], Path], OutputCheck],
) -> OutputCheck | None:
    """Return the check of `model`, which `builder` wrote with the passes in `reports`.

    `check_variant` checks each complete model. Returns None if `model` is complete itself.
    """
    passes = {report.name: find_pass(report.name) for report in reports if report.name in BUILT_IN}
    slicing = [r for r in reports if r.name in passes and passes[r.name].returns_last_position]
    signature, output_name = read_signature(builder.source.model), None
    if any(report.applied for report in slicing):
        output_name = find_logits_output(fusions.load(builder.source.model), signature)
    phases = split_phases(list(passes.values()), signature, builder.source.provider)
    if output_name is None and phases is None:
        return None
    head = replace(builder.source, label="fused", model=model)
    checks = []
    for phase_name, phase_passes in zip(_PHASE_SIZES, phases or [passes.values()], strict=False):
        omitted = passes.keys() - {fusion.name for fusion in phase_passes}
        selected = [r for r in reports if r.name not in omitted and r not in slicing]
        with cache.open_scratch_directory() as directory:
            path = directory / "complete.onnx"
            check = check_variant(builder.rebuild_variant(selected, path), path)
            if not check.passed:
                return check
            base = replace(head, label="complete", model=path, last_token_output=output_name)
            if phases:
                # A whole generation would run both phases, so compare single inferences.
                base, step = replace(base, generation=None), replace(head, generation=None)
                spec = replace(workload, scenario="inference", prompt_tokens=None, new_tokens=None)
                feed = load_workload(builder.source.model, spec).feeds[0]
                feeds = [
                    derive_feed(signature, feed, _PHASE_SIZES[phase_name], seed=seed)
                    for seed in range(_PHASE_FEED_COUNT)
                ]
                # The runtime optimises a branch differently, and quantisation amplifies that.
                comparison = judge_quality(base, {head.label: step}, feeds, builder.config.budget)
                check = msgspec.structs.replace(check, summary=f"{phase_name}: {check.summary}")
            else:
                comparison = check_outputs(base, head, workload=workload)
        if not comparison.passed:
            failed_pass = slicing[0].name if slicing and comparison.failed else None
            return msgspec.structs.replace(comparison, failed_pass=failed_pass, quality=[])
        checks.append(check)
    sentences = [check.summary for check in checks]
    if output_name:
        sentences.append(f"The written model returns the last position of {output_name!r}.")
    return msgspec.structs.replace(
        checks[0],
        max_error=max(check.max_error for check in checks),
        summary=" ".join(sentences),
        quality=[quality for check in checks for quality in check.quality],
    )
