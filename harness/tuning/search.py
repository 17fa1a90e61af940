"""Backward elimination: start with all passes, and remove those that give no speedup.

A pass is timed with the others applied, because some gain only in combination, and with its best
option variant. A tie on the workload is broken on a short sequence, where fixed costs dominate.
Finally, the runtime's own optimisers are disabled one at a time.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from fusions.pass_api import Pass
from fusions.registry import find_pass, list_pass_names, map_pass_references, resolve_passes
from harness.config import Case
from harness.errors import InputError, MeasurementError
from harness.progress import log, track_progress
from harness.records.tuning import Choice
from harness.runner.prepared import PreparedCase
from harness.statistics.verdict import Verdict
from harness.tuning.evaluator import VariantEvaluator
from harness.tuning.profile_estimates import compute_time_fraction, estimate_max_saving

# The runtime's optimisers that may cause a slowdown, keyed by an operator that they emit.
_OPTIMIZERS = {
    "SkipLayerNormalization": "SkipLayerNormFusion",
    "EmbedLayerNormalization": "EmbedLayerNormFusion",
    "Attention": "AttentionFusion",
    "BiasGelu": "BiasGeluFusion",
    "FastGelu": "FastGeluFusion",
    "QuickGelu": "QuickGeluFusion",
    "Gemm": "MatMulAddFusion",
    "FusedGemm": "GemmActivationFusion",
    "FusedMatMul": "MatMulScaleFusion",
    "FusedConv": "ConvActivationFusion",
    "ReorderOutput": "NchwcTransformer",
}
_MIN_LOSSY_GAIN = 0.1
_TIE_TIME_FRACTION = 1 / 6
_SAME_GRAPH_NOTE = "onnxruntime runs the same graph either way"
_NOISY_NOTE = "too noisy to drop"
_NO_SAVING_NOTE = "the kernels that run instead are no cheaper"


def search_variants(case: Case, evaluator: VariantEvaluator) -> tuple[PreparedCase, list[Choice]]:
    """Return the fastest variant of `case`, as timed by `evaluator`, and each choice made."""
    references = map_pass_references(case.passes or ())
    passes = resolve_passes(
        list_pass_names("default", "tune") if case.passes is None else case.passes
    )
    full_case = replace(
        case, passes=[references.get(fusion.name, fusion.name) for fusion in passes]
    )
    initial_state = _SearchState(evaluator, evaluator.build_variant(full_case))
    initial_state.drop_failing_passes()
    if initial_state.best.outputs and initial_state.best.outputs.unverified:
        return initial_state.best, initial_state.choices
    if not initial_state.best.has_wrong_output:
        evaluator.sample_if_slow(initial_state.best)

    requested_passes = {fusion.name for fusion in resolve_passes(case.passes)}

    def run_elimination(*, skip_intermediate_checks: bool) -> tuple[PreparedCase, list[Choice]]:
        state = _SearchState(
            evaluator,
            initial_state.best,
            [*initial_state.choices],
            skip_intermediate_checks,
            requested_passes,
        )
        for fusion in track_progress(sorted(passes, key=_get_evaluation_order), "Passes"):
            user_options = case.options.get(fusion.name, {})
            option_variants = [
                option_variant
                for option_variant in fusion.forms
                if option_variant.keys().isdisjoint(user_options)
            ]
            state.tune_pass(references.get(fusion.name, fusion.name), option_variants)
        for operator, optimizer in _OPTIMIZERS.items():
            state.try_without_optimizer(operator, optimizer)
        return state.best if state.best.outputs else evaluator.build_variant(
            state.best.case
        ), state.choices

    # Removing a pass rarely breaks a model, so the first attempt verifies only the final variant.
    with suppress(InputError, MeasurementError):
        best, choices = run_elimination(skip_intermediate_checks=True)
        if not best.has_wrong_output:
            return best, choices
    return run_elimination(skip_intermediate_checks=False)


def _get_evaluation_order(fusion: Pass) -> tuple[int, bool]:
    """Return a sort key: lossy passes first, and passes before their dependencies."""
    return ("quality", "real-tokens", "values").index(fusion.keeps), not fusion.requires


def _estimate_upper_speedup(verdict: Verdict) -> float:
    """Return the speedup plus about one standard error, so that noise is not a slowdown."""
    speedup = verdict.speedup or 1
    return speedup + (verdict.interval[1] - speedup) / 4 if verdict.interval else speedup


def _is_too_noisy(verdict: Verdict, threshold: float) -> bool:
    """Return True if the standard error exceeds both `threshold` and the estimated slowdown."""
    upper_speedup = _estimate_upper_speedup(verdict)
    return upper_speedup > max(1, (verdict.speedup or 1) + threshold)


@dataclass
class _SearchState:
    evaluator: VariantEvaluator
    best: PreparedCase
    choices: list[Choice] = field(default_factory=list)
    skip_intermediate_checks: bool = False  # do not verify after removing a pass
    requested_passes: Collection[str] = ()  # those that the case names, or else the defaults

    def drop_failing_passes(self) -> None:
        while self.best.outputs and self.best.has_wrong_output:
            check, names = self.best.outputs, self.best.case.passes or ()
            failing = [name for name in names if find_pass(name).name == check.failed_pass]
            if not failing:
                return
            self._record_choice(failing[0], kept=False, remark=f"wrong outputs. {check.summary}")
            for name in (dependants := self._list_dependants(failing[0])):
                self._record_choice(name, kept=False, remark=f"needs {check.failed_pass}")
            self.best = self.evaluator.build_variant(
                self._make_case_without(failing[0], *dependants)
            )

    def tune_pass(self, name: str, option_variants: Sequence[Mapping[str, Any]]) -> None:
        if self.best.has_wrong_output or name not in (self.best.case.passes or ()):
            return
        first_index = len(self.choices)
        for option_variant in (
            option_variants if find_pass(name).name in self._get_applied_passes() else ()
        ):
            self._try_option_variant(find_pass(name).name, option_variant)
        self._evaluate_pass(name)
        if name not in (self.best.case.passes or ()):  # drop its option variants too
            self.choices[first_index:] = [
                msgspec.structs.replace(choice, kept=False) for choice in self.choices[first_index:]
            ]

    def _get_applied_passes(self) -> set[str]:
        return {report.name for report in self.best.passes if report.applied}

    def _evaluate_pass(self, name: str) -> None:
        applied = self._get_applied_passes()
        supported = applied & set(find_pass(name).supports) if name in applied else ()
        if dependants := [*self._list_dependants(name), *supported]:
            self._record_choice(name, kept=True, remark=f"needed by {', '.join(dependants)}")
            return
        if find_pass(name).name not in applied:
            self._record_choice(name, kept=False, remark="it changes nothing in this model")
            others = [report for report in self.best.passes if report.name != find_pass(name).name]
            self.best = replace(self.best, case=self._make_case_without(name), passes=others)
            return
        without_pass = self.evaluator.build_variant(
            self._make_case_without(name), check=not self.skip_intermediate_checks
        )
        if without_pass.has_wrong_output:
            self._record_choice(name, kept=True, remark="the output check fails without it")
            return
        operator = find_pass(name).avoids_operator
        if operator and not self._get_time_fraction(operator, without_pass):
            self._record_choice(
                name, kept=False, remark=f"onnxruntime runs no {operator} without it"
            )
            self.best = without_pass
            return
        is_exact = find_pass(name).keeps == "values"
        # Accept an inconclusive gain, unless it is small and costs accuracy.
        is_optional = find_pass(name).selection != "default"
        min_gain = self.best.case.threshold * is_optional
        is_lossy_without = any(
            report.applied and report.keeps == "quality" for report in without_pass.passes
        )
        if not (is_exact or is_lossy_without):
            min_gain = _MIN_LOSSY_GAIN
        # The decision to quantise has a large effect, so its tie-break gets more time.
        tie_fraction = (
            3 * _TIE_TIME_FRACTION if find_pass(name).keeps == "quality" else _TIE_TIME_FRACTION
        )
        if not self._compare_and_record(
            name,
            without_pass,
            self.best,
            tie_fraction,
            min_inconclusive_gain=min_gain,
            should_keep_if_noisy=is_exact and find_pass(name).name in self.requested_passes,
        ):
            self.best = without_pass

    def _try_option_variant(self, name: str, option_variant: Mapping[str, Any]) -> None:
        case = self.best.case
        options = {**case.options, name: {**case.options.get(name, {}), **option_variant}}
        label = ", ".join(f"{name}.{key}={value}" for key, value in option_variant.items())
        candidate = self.evaluator.build_variant(replace(case, options=options))
        # An option variant has its pass's guarantee, so accept an inconclusive gain.
        self._try_candidate(
            label, candidate, _TIE_TIME_FRACTION, min_inconclusive_gain=case.threshold
        )

    def try_without_optimizer(self, operator: str, optimizer: str) -> None:
        if self.best.has_wrong_output:
            return
        case = self.best.case
        if self._get_time_fraction(operator, self.best) <= case.threshold:
            return
        candidate = self.best.disable_optimizers([*case.disabled_optimizers, optimizer])
        profiles = (
            self.evaluator.profile_variant(self.best),
            self.evaluator.profile_variant(candidate),
        )
        if estimate_max_saving(*profiles) < case.threshold:
            self._record_choice(f"{optimizer} off", kept=False, remark=_NO_SAVING_NOTE)
        else:
            self._try_candidate(f"{optimizer} off", candidate, tie_fraction=0)

    def _get_time_fraction(self, operator: str, variant: PreparedCase) -> float:
        return compute_time_fraction(operator, self.evaluator.profile_variant(variant))

    def _try_candidate(
        self,
        name: str,
        candidate: PreparedCase,
        tie_fraction: float,
        *,
        min_inconclusive_gain: float = math.inf,
    ) -> None:
        if candidate.outputs and candidate.has_wrong_output:
            self._record_choice(
                name, kept=False, remark=f"wrong outputs. {candidate.outputs.summary}"
            )
        elif self._compare_and_record(
            name, self.best, candidate, tie_fraction, min_inconclusive_gain=min_inconclusive_gain
        ):
            self.best = candidate

    def _compare_and_record(
        self,
        name: str,
        base: PreparedCase,
        head: PreparedCase,
        tie_fraction: float,
        *,
        min_inconclusive_gain: float,
        should_keep_if_noisy: bool = False,
    ) -> bool:
        """Return True to prefer `head` to `base`, and record the measurements as choices.

        Breaking a tie may take `tie_fraction` of the time limit. An inconclusive verdict counts as
        faster if its gain exceeds `min_inconclusive_gain`. With `should_keep_if_noisy`, `head` is
        also preferred if the timing is too noisy to decide, and there is no short sequence to time.
        """
        is_same_graph = (
            self.evaluator.profile_variant(base).graph_hash
            == self.evaluator.profile_variant(head).graph_hash
        )
        if is_same_graph and not (
            tie_fraction and self.evaluator.has_short_sequence_difference(base, head)
        ):
            self._record_choice(name, kept=False, remark=_SAME_GRAPH_NOTE)
            return False
        log.info("Timing with and without: %s", name)
        verdict = self.evaluator.compare_variants(base, head)
        choices = [self._make_choice(name, verdict, min_inconclusive_gain)]
        should_keep = choices[0].kept
        is_tie = not should_keep and verdict.verdict != "slower"
        if (
            tie_fraction
            and is_tie
            and (
                short_verdict := self.evaluator.compare_on_short_sequence(base, head, tie_fraction)
            )
        ):
            choices.append(
                self._make_choice(
                    f"{name}, on one short row", short_verdict, min_inconclusive_gain / 2
                )
            )
            should_keep = (
                choices[1].kept
                and (short_verdict.speedup or 1) * _estimate_upper_speedup(verdict) > 1
            )
        elif is_tie and should_keep_if_noisy and _is_too_noisy(verdict, head.case.threshold):
            choices, should_keep = [msgspec.structs.replace(choices[0], remark=_NOISY_NOTE)], True
        self.choices += [msgspec.structs.replace(choice, kept=should_keep) for choice in choices]
        return should_keep

    def _make_choice(self, name: str, verdict: Verdict, min_inconclusive_gain: float) -> Choice:
        gain = (verdict.speedup or 1) - 1
        is_probably_faster = verdict.verdict == "inconclusive" and gain > min_inconclusive_gain
        should_keep = verdict.verdict == "faster" or is_probably_faster
        remark = "probably faster" if is_probably_faster else verdict.verdict
        return Choice(name, should_keep, verdict.speedup, verdict.interval, remark)

    def _record_choice(self, name: str, *, kept: bool, remark: str) -> None:
        self.choices.append(Choice(name, kept, None, None, remark))

    def _list_dependants(self, name: str) -> list[str]:
        others = [other for other in self.best.case.passes or () if other != name]
        needs = {other: {fusion.name for fusion in resolve_passes([other])} for other in others}
        return [other for other in others if find_pass(name).name in needs[other]]

    def _make_case_without(self, *names: str) -> Case:
        case, removed = self.best.case, {find_pass(name).name for name in names}
        return replace(
            case,
            passes=[name for name in case.passes or () if name not in names],
            options={
                name: options for name, options in case.options.items() if name not in removed
            },
        )
