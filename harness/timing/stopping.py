"""The stopping rule: the duration of each process pair, and when a comparison ends."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from harness.records.metrics import METRICS
from harness.records.timing import TestParameters
from harness.statistics import sequential_test
from harness.statistics.metrics import MetricResult, judge_samples
from harness.timing.estimators import (
    SpeedupSamples,
    sample_total_times,
    sample_typical_runs,
    select_samples,
)
from harness.timing.pair import PairPlan, PairResult, list_samples

DEFAULT_TIME_LIMIT_S = 30

_MIN_PAIR_S = 0.12  # beyond this, variance between processes exceeds that within one
_MIN_RUN_COUNT = 200  # includes a path that one run in 50 takes, with a probability of 98%
_MAX_RUN_COUNT_WAIT_S = 5  # to reach _MIN_RUN_COUNT, for a model with no random operator
_LONG_PAIR_RUN_COUNT = 64
_MAX_LONG_PAIR_S = 1.5  # for a model with no random operator
_MAX_EXTENSION_FACTOR = 4  # of the time limit
_MAX_RANDOM_EXTENSION_FACTOR = 8  # a verdict on a rare slow path needs about 20 slow runs
_MIN_EXTENSION_PAIR_COUNT = 6
_TOTAL_TIME_CONFIDENCE = 0.9
_P99_REQUEST_COUNT = 200  # of each side in a pair; half of them are warm-up runs
_STARTUP_METRICS = frozenset({"load_time", "first_run_time"})


@dataclass(frozen=True, kw_only=True)
class TimingBudget:
    """Limits on the duration and pair count of one comparison."""

    time_limit_s: float | None = None  # None: the case's, or 30 s. It allows at least four pairs
    min_pair_count: int = 0  # time permitting, for a finer estimate than the verdict needs
    max_extra_pair_count: int = (
        0  # past the time limit, while a change is likely but not yet certain
    )
    can_extend: bool = True  # past the time limit, to confirm or exclude a slowdown
    profile: bool = True
    comparison_count: int = 1  # number of comparisons that share one false positive rate
    is_strict: bool = True  # if False, stop at the first confidence interval that gives a verdict


@dataclass
class SequentialTest:
    """The pairs of one comparison so far. Alternate `plan_pair` and `add_pair` until done."""

    design: TestParameters
    timing_budget: TimingBudget
    feed_count: int
    has_random_operators: bool  # so its runs on one feed may differ in cost
    concurrency: int = 1
    pairs: list[PairResult] = field(default_factory=list)
    _uses_total_time: bool = False
    _extra_pair_count: int = 0

    @property
    def time_limit_s(self) -> float:
        limit_s = self.timing_budget.time_limit_s
        return DEFAULT_TIME_LIMIT_S if limit_s is None else limit_s

    @property
    def samples(self) -> SpeedupSamples:
        """The samples that determine the verdict. Requires two pairs."""
        typical, total = self._sample_both_estimators(self.pairs)
        return select_samples(typical, total)

    @property
    def untimed_feed_count(self) -> int:
        return self.feed_count - len({feed for pair in self.pairs for feed in pair.feed_totals})

    def plan_pair(self) -> PairPlan:
        """Return the plan of the next pair.

        A periodic or seeded slow path restarts in every process, so only a long pair reaches it.
        """
        limit_s, run_count, max_duration_s = self.time_limit_s, 0, 0.0
        is_long = not self.pairs or self._uses_total_time
        if self.timing_budget.is_strict and self.has_random_operators:
            run_count, max_duration_s = _MIN_RUN_COUNT, limit_s / 6
        elif self.timing_budget.is_strict and is_long:
            run_count, max_duration_s = _LONG_PAIR_RUN_COUNT, min(limit_s / 6, _MAX_LONG_PAIR_S)
        if "p99_latency" in self.design.gates or self.concurrency > 1:
            run_count = max(run_count, math.ceil(_P99_REQUEST_COUNT / self.concurrency))
            max_duration_s = max(max_duration_s, limit_s / 20)
        return PairPlan(
            index=len(self.pairs),
            min_duration_s=max(_MIN_PAIR_S, limit_s / self.design.max_pairs),
            target_run_count=run_count,
            max_duration_s=max_duration_s,
            feed_budget_s=limit_s / 10 if self.timing_budget.is_strict else 0,
            has_serial_startup=not _STARTUP_METRICS.isdisjoint(self.design.gates),
        )

    def add_pair(self, pair: PairResult, elapsed_s: float) -> bool:
        """Add `pair`, which ended `elapsed_s` into the comparison. Return True to stop."""
        self.pairs.append(pair)
        pair_count = len(self.pairs)
        if pair_count < (sequential_test.MIN_PAIRS if self.timing_budget.is_strict else 2):
            return False
        typical, total = self._sample_both_estimators(self.pairs)
        samples = select_samples(typical, total)
        self._uses_total_time = samples is total
        if pair_count == self.design.max_pairs:
            return True
        if (
            pair_count >= self.timing_budget.min_pair_count
            and self._should_stop(samples, total, elapsed_s)
            and all(map(_is_gate_decided, self._judge_gates()))
        ):
            return True
        next_end_s = elapsed_s * (1 + 1 / pair_count)
        if pair_count < sequential_test.MIN_PAIRS or next_end_s <= self.time_limit_s:
            return False
        self._extra_pair_count += 1
        return not self._should_extend(samples, next_end_s)

    def _sample_both_estimators(
        self, pairs: Sequence[PairResult]
    ) -> tuple[SpeedupSamples, SpeedupSamples]:
        return sample_typical_runs(pairs, self.design), sample_total_times(pairs, self.design)

    def _judge_gates(self) -> list[MetricResult]:
        """Return the results of the gated metrics that are measured, other than throughput."""
        pairs = self.pairs
        return [
            judge_samples(METRICS[name], base, head, self.design)
            for name in self.design.gates
            if (base := list_samples(pairs, 0, name)) and (head := list_samples(pairs, 1, name))
        ]

    def _count_runs(self) -> int:
        totals = (total for pair in self.pairs for total in pair.feed_totals.values())
        return sum(min(total.run_count) for total in totals)

    def _should_stop(
        self, samples: SpeedupSamples, total: SpeedupSamples, elapsed_s: float
    ) -> bool:
        if not self.timing_budget.is_strict:
            return sequential_test.should_stop_lenient(samples.log_speedups, samples.design)
        if not sequential_test.should_stop_strict(samples.log_speedups, samples.design):
            return False
        if samples.verdict == "slower":
            return True
        # `same` and `faster` also require enough runs to sample a rare slow path, and a
        # confidence interval of the total time that excludes one.
        has_waited = elapsed_s > _MAX_RUN_COUNT_WAIT_S and not self.has_random_operators
        lower_bound = total.estimate.mean - total.estimate.compute_margin(_TOTAL_TIME_CONFIDENCE)
        return (
            (self._count_runs() >= _MIN_RUN_COUNT or has_waited)
            and not self.untimed_feed_count
            and lower_bound > -2 * self.design.threshold
        )

    def _should_extend(self, samples: SpeedupSamples, next_end_s: float) -> bool:
        """Return True if one more pair should be timed past the time limit."""
        is_change_likely = sequential_test.is_change_likely(samples.log_speedups, samples.design)
        if is_change_likely and self._extra_pair_count <= self.timing_budget.max_extra_pair_count:
            return True
        is_random = self.has_random_operators
        factor = _MAX_RANDOM_EXTENSION_FACTOR if is_random else _MAX_EXTENSION_FACTOR
        has_time = next_end_s <= factor * self.time_limit_s
        has_pairs = self._extra_pair_count <= _MIN_EXTENSION_PAIR_COUNT
        can_extend = (
            self.timing_budget.is_strict
            and self.timing_budget.can_extend
            and (has_time or has_pairs)
        )
        gates = self._judge_gates()
        has_regressed = samples.verdict == "slower" or any(g.verdict == "worse" for g in gates)
        if not can_extend or has_regressed:
            return False
        if any(gate.is_likely_worse for gate in gates):
            return True
        # On a noisy machine, the interval of a real slowdown may still contain 1 at the time limit.
        is_slowdown_suspected = samples.estimate.speedup < 1 - self.design.threshold and (
            has_time or is_change_likely or self._uses_total_time or is_random
        )
        needs_runs = is_random and self._count_runs() < _MIN_RUN_COUNT
        return is_slowdown_suspected or needs_runs or self.untimed_feed_count > 0


def _is_gate_decided(result: MetricResult) -> bool:
    return result.verdict == "worse" or result.excludes_regression
