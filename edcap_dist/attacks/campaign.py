"""Runs a search batch by batch on an executor's workers, and has the real classifiers judge what it finds."""

import secrets
import threading
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace

import numpy as np

from edcap_dist.attacks.results import AttackCounts, Judged, Kept
from edcap_dist.attacks.search import Batch, Search, Trials
from edcap_dist.attacks.victim import Victim
from edcap_dist.core import hardware
from edcap_dist.core.errors import RunError
from edcap_dist.core.options import ScanOptions
from edcap_dist.lowering.calling.library import finds_own_gpu
from edcap_dist.runtime.backend import Backend
from edcap_dist.runtime.executor import WorkerContext, Workload

# Batches and their seeds do not depend on the workers, so neither do the results.
_USUAL_ROWS, _MOST_ROWS, _FEWEST_BATCHES = 250, 2000, 8
# A batch grows until it has this many values, which hide the cost of a call, and never has more than the second.
_ENOUGH_VALUES, _MOST_VALUES = 1 << 16, 1 << 20
# With fewer features, threads cost more than they gain, and a GPU takes longer to start than the attack.
_WIDE = 100
_BUDGET_ROUNDING = 1e-12
# A search that may use threads keeps them, and its judges that may not take turns.
_ONE_JUDGE = threading.Lock()


@dataclass(frozen=True)
class Campaign:
    """One search, and the models that judge its points."""

    search: Search
    judges: Mapping[str, Victim]
    keeps_rows: bool
    pooled: bool = False  # its points compete with those of other campaigns, and are counted later

    def run(
        self,
        points: np.ndarray,
        truth: np.ndarray,
        truths: Mapping[str, np.ndarray],
        options: ScanOptions,
        backend: Backend,
        advanced: Callable[[int, int], object],
    ) -> dict[str, AttackCounts]:
        """Each judge's counts. `truth` has the searched model's class indices, and `truths` each judge's."""
        seed = secrets.randbits(64) if options.random_state is None else options.random_state
        size = _batch_rows(*points.shape)
        cuts = [slice(first, first + size) for first in range(0, len(points), size)]
        tasks = (
            _Task(cut.start, seed, points[cut], truth[cut], {name: truths[name][cut] for name in truths})
            for cut in cuts
        )
        wide = points.shape[1] >= _WIDE
        threads = options.threads or (None if wide else 1)
        workload = Workload(
            load=self.load,
            device=options.device,
            threads=threads,
            # A batch for each thread is faster than all threads on each product, if there are enough batches.
            thread_safe=self.search.victim.thread_safe and len(cuts) >= (threads or hardware.cores()),
            can_use_gpu=(
                self.search.can_use_gpu or any(finds_own_gpu(each.model) for each in self.judges.values())
            )
            and (wide or options.device == "cuda"),
        )
        totals, done = self._empty_counts(), 0
        advanced(done, len(points))
        with backend.executor(workload) as executor:
            for rows, counts in executor.map(tasks):
                for name, more in counts.items():
                    totals[name].merge(more)
                advanced(done := done + rows, len(points))
        return totals

    def load(self, context: WorkerContext) -> "Campaign":
        """The campaign with its models on the worker's device."""
        device = hardware.current_gpu() if context.on_gpu else "cpu"
        judges = {name: judge.on(device) for name, judge in self.judges.items()}
        return replace(self, search=self.search.on(device), judges=judges)

    def attack(self, task: "_Task") -> dict[str, AttackCounts]:
        search, counts = self.search, self._empty_counts()
        # The other tables do not say what the rows got before.
        detailed = search.has_budget or search.options.per_class
        before = {
            name: _in_turn(judge, judge.sweep, task.points) for name, judge in self.judges.items() if detailed
        }
        batch = Batch(task.points, task.truth, np.random.default_rng([task.seed, task.first]))
        for trials in search.run(batch):
            sizes = self._checked_sizes(batch, trials)
            for name, judge in self.judges.items():
                truth = task.truths[name][trials.sources]
                answers = _in_turn(judge, judge.sweep, trials.points)
                truth = truth if search.keeps_labels else np.full_like(truth, len(judge.classes))
                old, kept = before[name][:, trials.sources] if detailed else answers, None
                if self.keeps_rows:
                    own = _in_turn(judge, judge.answers, trials.points) if judge.thresholds else answers[0]
                    epsilons = np.full(len(own), trials.epsilon)
                    kept = Kept(task.first + trials.sources, epsilons, truth, own, sizes, trials.points)
                    kept = Kept(*(each[own != truth] for each in kept)) if search.probes else kept
                judged = Judged(task.first, trials.epsilon, truth, old, answers, trials.unstarted, kept)
                if self.pooled:
                    counts[name].uncounted.append(judged)
                else:
                    counts[name].count(judged)
        return counts

    def _empty_counts(self) -> dict[str, AttackCounts]:
        return {name: AttackCounts.empty(self.search, judge) for name, judge in self.judges.items()}

    def _checked_sizes(self, batch: Batch, trials: Trials) -> np.ndarray:
        """How far each point lies from its row. No search is trusted to have kept to its budget."""
        search, space = self.search, self.search.space
        sources = batch.points[trials.sources]
        changes = space.changes(sources, trials.points)
        sizes, epsilon = search.distance.size(changes), search.epsilons[trials.epsilon]
        limit = epsilon * (1 + _BUDGET_ROUNDING) + search.distance.size(space.rounding)[0]
        escaped = space.is_closed and space.outside(trials.points).any()
        altered = changes[:, ~space.free].any() or (np.isnan(sources) != np.isnan(trials.points)).any()
        if search.has_budget and (not (sizes <= limit).all() or escaped or altered):
            raise RunError(
                f"{search.options.method} left its budget of {epsilon:g}, so its results are void."
            )
        return sizes


def _in_turn(judge: Victim, ask: Callable[[np.ndarray], np.ndarray], points: np.ndarray) -> np.ndarray:
    with nullcontext() if judge.thread_safe else _ONE_JUDGE:
        return ask(points)


def _batch_rows(rows: int, features: int) -> int:
    grown = min(rows // _FEWEST_BATCHES, _ENOUGH_VALUES // features, _MOST_ROWS)
    return max(1, min(max(grown, _USUAL_ROWS), _MOST_VALUES // features))


@dataclass(frozen=True)
class _Task:
    first: int  # the number of its first row
    seed: int
    points: np.ndarray
    truth: np.ndarray
    truths: dict[str, np.ndarray]

    def __call__(self, campaign: Campaign) -> tuple[int, dict[str, AttackCounts]]:
        return len(self.points), campaign.attack(self)
