"""Test the search with a fake evaluator whose speedups are known."""

from dataclasses import replace
from math import prod
from pathlib import Path

import pytest

from fusions import Pass, PassReport
from fusions.registry import resolve_passes
from harness.config import Case
from harness.errors import MeasurementError
from harness.records.kernels import KernelProfile, KernelTotal
from harness.records.outputs import OutputCheck
from harness.runner.prepared import PreparedCase
from harness.runtime.session_spec import SessionSpec
from harness.statistics.verdict import Verdict
from harness.tuning.search import search_variants

CUSTOM_PASS = Pass(
    "own", lambda context: (), lambda plan, context: None, forms=[{"size": 2}, {"size": 3}]
)
CUSTOM_PASS_REFERENCE = f"{__name__}:CUSTOM_PASS"


class FakeEvaluator:
    """`gains` maps "+"-joined settings to the speedup when all of them are present."""

    def __init__(self, gains, wrong=None, operators=(), margin=0, short_sequence_gains=None):
        self.gains, self.wrong, self.operators, self.margin = gains, wrong, operators, margin
        self.known = {setting for combination in gains for setting in combination.split("+")}
        self.comparison_count, self.short_sequence_gains = 0, short_sequence_gains
        self.short_margin = 0  # for a comparison shorter than half the time limit
        self.has_different_branches = False
        self.check_count, self.required_pass = 0, None  # without that pass, the outputs are wrong

    def get_settings(self, case):
        options = [
            f"{key}={value}" for values in case.options.values() for key, value in values.items()
        ]
        passes = [fusion.name for fusion in resolve_passes(case.passes)]
        return self.known & {*passes, *options, *case.disabled_optimizers}

    def get_speedup(self, variant):
        present = self.get_settings(variant.case)
        return prod(gain for names, gain in self.gains.items() if present >= set(names.split("+")))

    def sample_if_slow(self, variant):
        pass

    def build_variant(self, case, check=True):
        side = SessionSpec("model", Path("model.onnx"))
        passes = [
            PassReport(fusion.name, fusion.name in self.known)
            for fusion in resolve_passes(case.passes)
        ]
        present = self.get_settings(case)
        has_passed = self.wrong not in present and self.required_pass in (None, *present)
        self.check_count += check
        outputs = OutputCheck(
            has_passed, 1, 0.0, "They differ.", None if has_passed else self.wrong
        )
        return PreparedCase(
            case, side, side, "", "", [], {}, None, None, passes, outputs if check else None
        )

    def profile_variant(self, variant):
        totals = [KernelTotal(name, 100, 1) for name in self.operators]
        return KernelProfile(1, totals, graph_hash=str(sorted(self.get_settings(variant.case))))

    def compare_variants(self, base, head):
        self.comparison_count += 1
        speedup = self.get_speedup(head) / self.get_speedup(base)
        verdict = "faster" if speedup > 1.01 else "slower" if speedup < 0.99 else "same"
        if self.margin:
            verdict = "inconclusive"
        return Verdict(verdict, speedup, (speedup - self.margin, speedup + self.margin))

    def has_short_sequence_difference(self, base, head):
        return self.has_different_branches

    def compare_on_short_sequence(self, base, head, time_fraction):
        noisy = FakeEvaluator(
            self.short_sequence_gains or {}, margin=self.short_margin * (time_fraction < 0.5)
        )
        return self.short_sequence_gains and noisy.compare_variants(base, head)


def run_search(passes, evaluator, **settings):
    best, choices = search_variants(
        replace(Case(name="", model="", passes=passes), **settings), evaluator
    )
    return best.case, {choice.name: choice for choice in choices}


def test_search_keeps_faster_passes_and_skips_unapplied():
    evaluator = FakeEvaluator({"attention": 0.9, "slice-pushdown": 1.2, "fold-shapes": 1.001})
    case, choices = run_search(None, evaluator)
    assert case.passes == ["slice-pushdown"]
    assert choices["slice-pushdown"].speedup == pytest.approx(1.2)
    assert choices["attention"].remark == "slower"
    assert "changes nothing" in choices["matmul-nbits-bias"].remark
    assert evaluator.comparison_count == 3


@pytest.mark.parametrize(
    ("operators", "expected_count"), [(["Add"], 0), (["SkipLayerNormalization"], 1)]
)
def test_residual_norm_is_timed_only_where_the_runtime_would_fuse(operators, expected_count):
    evaluator = FakeEvaluator({"residual-norm": 1.1}, operators=operators)
    assert run_search(["residual-norm"], evaluator)[0].passes == ["residual-norm"] * expected_count
    assert evaluator.comparison_count == expected_count


@pytest.mark.parametrize(
    ("passes", "name", "speedup", "margin", "expected_kept"),
    [
        (["merge-projections"], "merge-projections", 0.98, 0.2, True),
        (None, "fold-shapes", 0.98, 0.2, True),
        (None, "merge-projections", 0.98, 0.2, False),  # nobody asked for it
        (["tanh-gelu"], "tanh-gelu", 0.98, 0.2, False),  # it changes values
        (["merge-projections"], "merge-projections", 0.9, 0.2, False),
        (["merge-projections"], "merge-projections", 1, 0.02, False),
    ],
)
def test_noise_alone_does_not_drop_a_requested_pass(passes, name, speedup, margin, expected_kept):
    case, choices = run_search(passes, FakeEvaluator({name: speedup}, margin=margin))
    assert (name in case.passes) == choices[name].kept == expected_kept


def test_search_keeps_passes_that_gain_only_in_combination():
    gains = {"attention": 0.97, "slice-pushdown": 1, "attention+slice-pushdown": 1.2}
    assert run_search(None, FakeEvaluator(gains))[0].passes == ["attention", "slice-pushdown"]


@pytest.mark.parametrize(("gain", "expected_kept"), [(2, ["attention", "unpad"]), (0.9, [])])
def test_search_keeps_dependency_only_while_required(gain, expected_kept):
    assert (
        run_search(["unpad"], FakeEvaluator({"attention": 0.95, "unpad": gain}))[0].passes
        == expected_kept
    )


def test_search_evaluates_dependants_first():
    case, choices = run_search(None, FakeEvaluator({"attention": 0.9, "pack-attention": 0.9}))
    assert case.passes == []
    assert choices["pack-attention"].remark == choices["attention"].remark == "slower"


@pytest.mark.parametrize(("gain", "expected_kept"), [(2, ["smooth-quant", "int8"]), (1.001, [])])
def test_search_keeps_smooth_quant_only_with_int8(gain, expected_kept):
    evaluator = FakeEvaluator({"smooth-quant": 1, "int8": gain})
    assert run_search(["smooth-quant", "int8"], evaluator)[0].passes == expected_kept


@pytest.mark.parametrize(("gain", "expected_kept"), [(1.3, True), (1.02, False)])
def test_search_evaluates_pass_with_best_option_variant(gain, expected_kept):
    case, choices = run_search(["int8"], FakeEvaluator({"int8": 0.95, "prefer=speed": gain}))
    assert case.options == ({"int8": {"prefer": "speed"}} if expected_kept else {})
    assert choices["int8"].speedup == pytest.approx(0.95 * gain)
    assert choices["int8"].kept == choices["int8.prefer=speed"].kept == expected_kept


def test_search_evaluates_unpad_with_selected_int8_options():
    gains = {"int8": 2, "prefer=speed": 1.1, "unpad": 0.99, "unpad+prefer=speed": 1.08}
    assert "unpad" in run_search(["int8", "unpad"], FakeEvaluator(gains))[0].passes


def test_search_omits_inexact_passes_by_default():
    assert run_search(None, FakeEvaluator({"unpad": 2, "int8": 2, "attention": 1.1}))[0].passes == [
        "attention"
    ]


def test_search_drops_failing_pass_and_dependants():
    evaluator = FakeEvaluator(
        {"attention": 2, "unpad": 2, "slice-pushdown": 1.1}, wrong="attention"
    )
    case, choices = run_search(["unpad", "slice-pushdown"], evaluator)
    assert case.passes == ["slice-pushdown"]
    assert "wrong outputs" in choices["attention"].remark
    assert choices["unpad"].remark == "needs attention"


def test_search_keeps_only_exact_pass_when_small_gain_is_inconclusive():
    gains = {"attention": 1.05, "int8": 1.05, "BiasGeluFusion": 1.05}
    evaluator = FakeEvaluator(gains, operators=["BiasGelu"], margin=0.1)
    case, _ = run_search(["attention", "int8"], evaluator)
    assert (case.passes, list(case.disabled_optimizers)) == (["attention"], [])


@pytest.mark.parametrize(
    ("name", "on_workload", "margin", "short_sequence_gain", "expected_kept"),
    [
        ("pointwise-conv", 1, 0, 1.05, True),
        ("pointwise-conv", 0.98, 0.1, 1.05, True),
        ("pointwise-conv", 0.975, 0.06, 1.02, True),
        ("pointwise-conv", 1, 0, 1, False),
        ("pointwise-conv", 0.98, 0, 1.5, False),
        ("pointwise-conv", 0.92, 0.1, 1.05, False),
        ("int8", 0.98, 0.04, 1.15, True),
        ("int8", 1, 0, 1, False),
    ],
)
def test_short_sequence_breaks_only_ties(
    name, on_workload, margin, short_sequence_gain, expected_kept
):
    evaluator = FakeEvaluator(
        {name: on_workload}, margin=margin, short_sequence_gains={name: short_sequence_gain}
    )
    case, choices = run_search([name], evaluator)
    assert case.passes == [name] * expected_kept
    assert {choice.kept for choice in choices.values() if choice.name != "int8.prefer=speed"} == {
        expected_kept
    }
    assert choices[name].speedup == pytest.approx(on_workload)


def test_int8_tie_break_gets_longer_time_limit():
    evaluator = FakeEvaluator({"int8": 1}, short_sequence_gains={"int8": 1.08})
    evaluator.short_margin = 0.2
    assert run_search(["int8"], evaluator)[0].passes == ["int8"]


@pytest.mark.parametrize("differ", [False, True])
def test_search_times_pass_in_short_sequence_branch(differ):
    evaluator = FakeEvaluator({"pointwise-conv": 1}, short_sequence_gains={"pointwise-conv": 1.05})
    evaluator.profile_variant, evaluator.has_different_branches = (
        lambda _: KernelProfile(1, []),
        differ,
    )
    assert run_search(["pointwise-conv"], evaluator)[0].passes == ["pointwise-conv"] * differ


def test_search_keeps_default_pass_when_inconclusive():
    evaluator = FakeEvaluator({"rotary": 1.004, "pointwise-conv": 1.004}, margin=0.02)
    assert run_search(["rotary", "pointwise-conv"], evaluator)[0].passes == ["rotary"]


def test_search_keeps_option_variant_when_inconclusive():
    evaluator = FakeEvaluator({"int8": 2, "prefer=speed": 1.03}, margin=0.1)
    assert run_search(["int8"], evaluator)[0].options == {"int8": {"prefer": "speed"}}


def test_short_sequence_decides_inconclusive_option_variant():
    gains = {"int8": 2, "prefer=speed": 1.005}
    assert run_search(["int8"], FakeEvaluator(gains, margin=0.1))[0].options == {}
    evaluator = FakeEvaluator(gains, margin=0.1, short_sequence_gains={"prefer=speed": 1.08})
    assert run_search(["int8"], evaluator)[0].options == {"int8": {"prefer": "speed"}}


def test_search_verifies_only_initial_and_final_variants():
    evaluator = FakeEvaluator({"attention": 0.9, "rotary": 0.9, "slice-pushdown": 1.2})
    best, _ = search_variants(Case(name="", model=""), evaluator)
    assert (best.case.passes, best.outputs.passed, evaluator.check_count) == (
        ["slice-pushdown"],
        True,
        2,
    )


@pytest.mark.parametrize("crashes", [False, True])
def test_search_keeps_pass_if_removal_breaks_model(crashes):
    evaluator = FakeEvaluator({"attention": 0.9, "rotary": 0.9})
    evaluator.required_pass, original_profile = "attention", evaluator.profile_variant

    def profile_or_raise(variant):
        if crashes and "attention" not in variant.case.passes:
            raise MeasurementError("It crashed.")
        return original_profile(variant)

    evaluator.profile_variant = profile_or_raise
    best, choices = search_variants(
        Case(name="", model="", passes=["attention", "rotary"]), evaluator
    )
    assert (best.case.passes, best.outputs.passed) == (["attention"], True)
    assert [choice.remark for choice in choices] == ["slower", "the output check fails without it"]


def test_search_selects_fastest_valid_options_unless_user_set_them(monkeypatch):
    monkeypatch.setattr("fusions.registry.resolve_name", lambda name: CUSTOM_PASS)
    gains = {"own": 1.1, "size=2": 1.1, "size=3": 1.3}
    assert run_search([CUSTOM_PASS_REFERENCE], FakeEvaluator(gains))[0].options == {
        "own": {"size": 3}
    }
    assert run_search([CUSTOM_PASS_REFERENCE], FakeEvaluator(gains, "size=3"))[0].options == {
        "own": {"size": 2}
    }
    chosen = {"own": {"size": 1}}
    assert (
        run_search([CUSTOM_PASS_REFERENCE], FakeEvaluator(gains), options=chosen)[0].options
        == chosen
    )


def test_search_disables_only_applied_optimisers():
    gains = {"SkipLayerNormFusion": 1.1, "BiasGeluFusion": 0.9, "AttentionFusion": 2}
    evaluator = FakeEvaluator(gains, operators=["SkipLayerNormalization", "BiasGelu", "Gemm"])
    case, choices = run_search([], evaluator)
    assert case.disabled_optimizers == ["SkipLayerNormFusion"]
    assert "same graph" in choices["MatMulAddFusion off"].remark
    assert evaluator.comparison_count == 2


@pytest.mark.parametrize(
    ("matmul_us", "replacement", "expected_count"),
    [
        (90_000, KernelTotal("Gelu", 12_000, 6), 0),
        (90_000, KernelTotal("Gelu", 9_500, 6), 1),
        (180_000, KernelTotal("Gelu", 12_000, 6), 1),  # the machine ran at half speed
        (90_000, KernelTotal("Gelu", 12_000, 600), 1),  # mostly profiler overhead
    ],
)
def test_search_skips_optimiser_if_replacement_kernels_are_slower(
    matmul_us, replacement, expected_count
):
    def make_profile(variant):
        if variant.case.disabled_optimizers:
            return KernelProfile(
                1, [KernelTotal("MatMul", matmul_us, 9), replacement], graph_hash="a"
            )
        return KernelProfile(
            1, [KernelTotal("MatMul", 90_000, 9), KernelTotal("BiasGelu", 10_000, 6)]
        )

    evaluator = FakeEvaluator({})
    evaluator.profile_variant = make_profile
    remark = run_search([], evaluator)[1]["BiasGeluFusion off"].remark
    assert (evaluator.comparison_count, "no cheaper" in remark) == (
        expected_count,
        not expected_count,
    )
