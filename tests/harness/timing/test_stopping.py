"""Whole comparisons on simulated runs, with a simulated clock."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from msgspec import structs

from harness.records.timing import TestParameters
from harness.runtime.feed_sampling import sample_feeds
from harness.statistics import sequential_test
from harness.timing.blocks import FeedTotal
from harness.timing.pair import PairResult
from harness.timing.stopping import SequentialTest, TimingBudget

DESIGN = TestParameters(threshold=0.01, alpha=0.01, max_pairs=sequential_test.MAX_PAIRS)


def make_pair(speedup, feed_totals=None):
    feed_totals = feed_totals or {0: FeedTotal((speedup * 100, 100), (100, 100))}
    return PairResult([], (speedup, 1), feed_totals, ({}, {}), is_pinned=True)


def simulate_comparison(random, run_s, slowdown=1.0, slow_probability=0.0, total_noise=0.01):
    """A slow run of head takes 11 times as long. Returns the finished test."""
    test = SequentialTest(DESIGN, TimingBudget(), 1, has_random_operators=slow_probability > 0)
    elapsed_s = 0
    while True:
        plan = test.plan_pair()
        duration_s = min(plan.target_run_count * 2 * run_s, plan.max_duration_s)
        run_count = int(max(duration_s, plan.min_duration_s) / 2 / run_s) + 1
        speedup = np.exp(random.normal(0, 0.007)) / slowdown
        head_total = run_count + 10 * random.binomial(run_count, slow_probability)
        base_total = run_count * speedup * np.exp(random.normal(0, total_noise))
        elapsed_s += 0.05 + (run_count + head_total) * run_s
        totals = {0: FeedTotal((base_total, head_total), (run_count, run_count))}
        if test.add_pair(make_pair(speedup, totals), elapsed_s):
            return test


def count_verdicts(trial_count, run_s, **options):
    random = np.random.default_rng(0)
    tests = (simulate_comparison(random, run_s, **options) for _ in range(trial_count))
    return Counter(test.samples.verdict for test in tests)


@pytest.mark.parametrize("run_s", [1e-4, 1e-2, 5e-2])
@pytest.mark.parametrize("slow_probability", [1 / 5, 1 / 50])
def test_intermittent_slow_path_is_slower(run_s, slow_probability):
    assert count_verdicts(40, run_s, slow_probability=slow_probability)["slower"] >= 38


def test_noise_in_total_time_keeps_error_rates():
    verdicts = count_verdicts(100, 1e-3, total_noise=0.03)
    assert verdicts["slower"] + verdicts["faster"] <= 1
    assert verdicts["same"] >= 95
    assert count_verdicts(100, 1e-3, slowdown=1.02, total_noise=0.03)["slower"] >= 97


def test_noisy_slowdown_extends_time_limit_without_false_positives():
    """Pairs of a second with 4% noise leave most 2% slowdowns undecided at the limit of 30 s."""
    random = np.random.default_rng(0)

    def simulate_verdict(slowdown):
        test = SequentialTest(DESIGN, TimingBudget(), 1, False)
        while not test.add_pair(make_pair(random.lognormal(0, 0.04) / slowdown), len(test.pairs)):
            pass
        return test.samples.verdict

    assert [simulate_verdict(1.02) for _ in range(30)].count("slower") >= 21
    assert sum(simulate_verdict(1) in ("slower", "faster") for _ in range(50)) == 0


@pytest.mark.parametrize(
    ("speedups", "max_extra_pairs", "pair_count", "verdict"),
    [
        ((1.9, 2.4), 0, 4, "inconclusive"),
        ((1.9, 2.4), 6, 5, "faster"),
        ((0.9, 1.2), 6, 4, "inconclusive"),
        ((0.765, 0.795), 0, 4, "slower"),
        ((0.75, 0.81), 0, 5, "slower"),
    ],
)
def test_only_likely_change_extends_time_limit(speedups, max_extra_pairs, pair_count, verdict):
    test = SequentialTest(
        DESIGN, TimingBudget(time_limit_s=0, max_extra_pair_count=max_extra_pairs), 1, False
    )
    while not test.add_pair(make_pair(speedups[len(test.pairs) % 2]), elapsed_s=1):
        pass
    assert (len(test.pairs), test.samples.verdict) == (pair_count, verdict)


@pytest.mark.parametrize(("time_limit_s", "verdict"), [(30, "slower"), (1, "same")])
def test_slow_feed_is_found_or_reported_as_untimed(time_limit_s, verdict):
    """Each pair takes a second, and times 4 of 64 feeds. Only the last feed is slower."""
    random = np.random.default_rng(0)
    test = SequentialTest(DESIGN, TimingBudget(time_limit_s=time_limit_s), 64, False)
    is_done = False
    while not is_done:
        totals = {
            feed: FeedTotal((random.normal(100, 0.2), 500 if feed == 63 else 100), (100, 100))
            for feed in sample_feeds(range(64), 4, len(test.pairs))
        }
        base_ns, head_ns = np.sum([total.total_ns for total in totals.values()], axis=0)
        is_done = test.add_pair(make_pair(base_ns / head_ns, totals), len(test.pairs) + 1)
    assert test.samples.verdict == verdict
    assert (test.untimed_feed_count > 0) == (verdict == "same")


@pytest.mark.parametrize(("gates", "waits"), [({}, False), ({"load_time": 0.1}, True)])
def test_stopping_rule_waits_for_gated_metric(gates, waits):
    test = SequentialTest(structs.replace(DESIGN, gates=gates), TimingBudget(), 1, False)
    is_done = False
    while not is_done:
        samples = ({"load_time": 1}, {"load_time": (0.9, 1.1)[len(test.pairs) % 2]})
        is_done = test.add_pair(replace(make_pair(1), samples=samples), elapsed_s=1)
    assert (len(test.pairs) > sequential_test.MIN_PAIRS) == waits
    assert len(test.pairs) < 20 and test.plan_pair().has_serial_startup == waits
