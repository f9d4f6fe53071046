"""The plan of a sample: uniform screening draws, a pilot for each rare region, and the draws that each proposal gets.

A region is a class's, or under the label None all that the model accepts.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from edcap_dist.engines.devices.cpu import HOST
from edcap_dist.estimation.annealing import Gate
from edcap_dist.estimation.labelling import DrawLabeller, one_blas_thread
from edcap_dist.estimation.oracle import Oracle
from edcap_dist.estimation.pilot import Fit, StartingCells, fit_proposal, fit_smooth_proposal
from edcap_dist.estimation.progress import Answer, Progress, Screening
from edcap_dist.estimation.proposals import Mixture, Uniform
from edcap_dist.estimation.tasks import NO_KEYS, PILOT, SCREENING, Tasks, generator

_SCREENING_SHARE, _LONGEST_SCREENING = 0.08, 1 << 20
_PILOT_SHARE, _SHORTEST_PILOT = 0.35, 50
_LEAST_UNIFORM_SHARE = 0.25
# A class needs no proposal if it has this share of the box, or this much of an even share.
_COMMON, _COMMON_AMONG_MANY, _SURE_HITS = 0.05, 0.3, 5
# Such a class decides Excess and Approx. Beside it, another needs no proposal if uniform draws would hit it so often,
# and otherwise gets so many draws, or this share of the budget.
_ENOUGH_BESIDE_COMMON, _DRAWS_BESIDE_COMMON, _SHARE_BESIDE_COMMON = 1000, 100_000, 0.01
# A gate's region needs no proposal if it has this share of the box. A class needs none of its own with this share
# of the gate's region. The others' pilots get this share.
_COMMON_GATE, _COMMON_IN_A_GATE, _SHARE_IN_A_GATE = 0.02, 0.04, 0.25
# Of a class's screening hits, so many are kept.
_MOST_FOUND = 2000
# With more arithmetic than this for a cell, labelling takes a pilot longer than fitting.
_SLOW_WORK = 200_000


class Plan(NamedTuple):
    proposals: dict[int | None, Mixture]
    guided_draws: dict[int | None, int]
    uniform_draws: int
    gate: Gate | None = None  # if its region has a proposal, which is then annealed
    log_accepted: float = 0.0  # roughly the size of that region


class Fitted(NamedTuple):
    proposal: Mixture | None
    log_size: float
    draws: int
    evaluations: int
    answers: list[Answer]
    last_counts: np.ndarray  # by label, in the last round


@dataclass(frozen=True)
class Pilot:
    fit: Callable[[StartingCells, Oracle, int], Fit]
    start: StartingCells
    wanted: np.ndarray  # true at the region's labels
    earlier: Sequence[Answer]

    def __call__(self, labeller: DrawLabeller, budget: int) -> Fitted:
        oracle = Oracle(
            labeller.label, self.wanted, labeller.shape, labeller.known, labeller.rng, self.earlier
        )
        return self.run(oracle, budget)

    def run(self, oracle: Oracle, budget: int) -> Fitted:
        return Fitted(
            *self.fit(self.start, oracle, budget),
            oracle.draws,
            oracle.evaluations,
            oracle.answers,
            oracle.last_counts,
        )


class Planner:
    """What `progress` holds already is not asked again, unless it is `doubted`."""

    def __init__(
        self, tasks: Tasks, classes: int, progress: Progress, doubted: bool, advanced: Callable[[int], None]
    ) -> None:
        """`advanced` is told the draws so far whenever `progress` has gained something."""
        self._tasks, self._classes, self._progress, self._doubted = tasks, classes, progress, doubted
        self._advanced, self._budget = advanced, progress.planned
        self._screened = min(int(_SCREENING_SHARE * self._budget), _LONGEST_SCREENING)
        self.spent = self.evaluations = 0

    def plan(self, draws: int, gate: Gate | None) -> Plan:
        """Of so many draws, the screening and the pilots included."""
        screening = self._screen()
        found = self._drawn_again(screening.numbers)
        starts = {}
        for label, cells in found.items():
            if (anchors := self._tasks.known.anchors(label)).size or cells.size:
                share = cells.shape[1] / screening.hits[label] if cells.size else 1
                starts[label] = StartingCells(anchors, cells, self._screened * share)
        if gate and sum(screening.hits) < _COMMON_GATE * self._screened:
            return self._for_a_gate(gate, starts, draws)
        common, fit = self._classes - len(found), fit_smooth_proposal if gate else fit_proposal
        beside_common = len(starts) * max(_DRAWS_BESIDE_COMMON, _SHARE_BESIDE_COMMON * self._budget)
        for_rare = (
            min(self._budget, beside_common) if common and self._progress.favours_common else self._budget
        )
        proposals = _proposals(self._pilots(fit, dict(starts.items()), _PILOT_SHARE * for_rare))
        common += sum(start.found.size > 0 for label, start in starts.items() if label not in proposals)
        guided = (draws - self.spent) * min(
            1 - _LEAST_UNIFORM_SHARE, len(proposals) / max(1, len(proposals) + common)
        )
        if for_rare < self._budget:
            guided = min(guided, (1 - _PILOT_SHARE) * for_rare)
        return self._shared_out(proposals, dict.fromkeys(proposals, 1.0), guided, draws)

    def _for_a_gate(self, gate: Gate, starts: dict[int, StartingCells], draws: int) -> Plan:
        """The classes divide one region, so they share its proposal. Only one that is rare there gets another."""
        found = np.hstack([self._tasks.shape[:, :0], *(start.found for start in starts.values())])
        whole = StartingCells(self._tasks.known.anchors(None), found, self._screened)
        fitted = self._pilots(
            partial(fit_smooth_proposal, scores=gate.scores),
            {None: whole},
            (1 - _SHARE_IN_A_GATE) * _PILOT_SHARE * self._budget,
        )
        if None not in (proposals := _proposals(fitted)):
            return self._shared_out({}, {}, 0, draws)
        hits = fitted[None].last_counts[:-1]
        rare: dict[int | None, StartingCells] = {
            label: replace(start, outer=proposals[None])
            for label, start in starts.items()
            if hits[label] < _COMMON_IN_A_GATE * hits.sum()
        }
        fitted |= self._pilots(fit_smooth_proposal, rare, _SHARE_IN_A_GATE * _PILOT_SHARE * self._budget)
        proposals = _proposals(fitted)
        # A class with few rows may decide Excess, however small its region.
        excess = {
            label: fitted[label].log_size - math.log(self._tasks.known.rows_of(label)) for label in proposals
        }
        roots = {label: math.exp(min(own - excess[None], 0) / 2) for label, own in excess.items()}
        weights = {label: max(root, _SHARE_IN_A_GATE / 2 / len(roots)) for label, root in roots.items()}
        plan = self._shared_out(proposals, weights, (draws - self.spent) * (1 - _LEAST_UNIFORM_SHARE), draws)
        return plan._replace(gate=gate, log_accepted=fitted[None].log_size)

    def _shared_out(
        self,
        proposals: dict[int | None, Mixture],
        weights: dict[int | None, float],
        guided: float,
        draws: int,
    ) -> Plan:
        total = sum(weights.values())
        each = {label: own for label in proposals if (own := int(guided * weights[label] / total))}
        return Plan(
            {label: proposals[label] for label in each}, each, draws - self.spent - sum(each.values())
        )

    def _screen(self) -> Screening:
        progress, draws = self._progress, self._screened
        if progress.screening is None or self._doubted:
            results = list(self._tasks.in_order(self._tasks.uniform(_screening_hits, 0, draws, SCREENING)))
            hits = np.sum([result.answer[0] for result in results], axis=0)[:-1]
            enough = max(_SURE_HITS, draws * min(_COMMON, _COMMON_AMONG_MANY / self._classes))
            if hits.max() >= enough and progress.favours_common:
                enough = min(enough, max(_SURE_HITS, _ENOUGH_BESIDE_COMMON * draws / self._budget))
            numbers = {}
            for label in np.flatnonzero(hits < enough).tolist():
                own = np.concatenate([result.answer[1].get(label, NO_KEYS) for result in results])
                numbers[label] = np.sort(own)[:_MOST_FOUND].tolist()
            screening = Screening(hits.tolist(), numbers, sum(result.evaluations for result in results))
            if screening != progress.screening:
                progress.screening, progress.answers, progress.tallies = screening, {}, {}
        assert progress.screening is not None
        self._count(draws, progress.screening.evaluations)
        return progress.screening

    def _drawn_again(self, numbers: dict[int, list[int]]) -> dict[int, np.ndarray]:
        """The screening's cells with each label's numbers. Sending those of every label would take longer."""
        shape, first = self._tasks.shape, 0
        wanted, parts = (
            np.sort(np.array([n for own in numbers.values() for n in own], np.int64)),
            [shape[:, :0]],
        )
        rng, draws = generator(self._tasks.seed, (SCREENING,)), int(wanted.max(initial=-1)) + 1
        for cells in Uniform(shape).lists(HOST, shape, draws, rng):
            parts.append(cells.on_host(wanted[(first <= wanted) & (wanted < first + cells.count)] - first))
            first += cells.count
        found = np.hstack(parts)
        return {label: found.take(wanted.searchsorted(own), axis=1) for label, own in numbers.items()}

    def _pilots(
        self, fit: Callable[..., Fit], starts: dict[int | None, StartingCells], draws: float
    ) -> dict[int | None, Fitted]:
        """Each runs on a worker. Where that would leave most idle, they run here and the workers label."""
        tasks, labels, fitted = self._tasks, np.arange(self._classes + 1), {}
        if not starts or (each := int(draws) // len(starts)) < _SHORTEST_PILOT:
            return {}
        pilots = {
            label: Pilot(
                fit,
                start,
                labels < self._classes if label is None else labels == label,
                [] if self._doubted else self._progress.answers.get(name_of(label), []),
            )
            for label, start in starts.items()
        }
        is_slow = tasks.work is None or tasks.work > _SLOW_WORK
        if 2 * len(pilots) <= tasks.slots and (is_slow or len(pilots) == 1):
            results = (self._run_here(label, pilot, each) for label, pilot in pilots.items())
        else:
            waiting = [
                tasks.one(pilot, each, stream_of(PILOT, label), label) for label, pilot in pilots.items()
            ]
            results = (result.answer for result in tasks.in_order(waiting))
        for label, own in zip(pilots, results, strict=True):
            fitted[label] = own
            self._record(label, own.answers)
            self._count(own.draws, own.evaluations)
        return fitted

    def _run_here(self, label: int | None, pilot: Pilot, budget: int) -> Fitted:
        def ask(cells: np.ndarray) -> np.ndarray:
            if len(oracle.answers) > len(self._progress.answers.get(name_of(label), [])):
                self._record(label, oracle.answers)
            self._advanced(self.spent + oracle.draws - cells.shape[1])
            return tasks.label(cells)

        tasks = self._tasks
        rng, known = generator(tasks.seed, stream_of(PILOT, label)), tasks.keys.get(label, NO_KEYS)
        oracle = Oracle(ask, pilot.wanted, tasks.shape, known, rng, pilot.earlier)
        with one_blas_thread():
            return pilot.run(oracle, budget)

    def _record(self, label: int | None, answers: list[Answer]) -> None:
        """Other answers give another proposal, under which the weights so far mean nothing."""
        if answers != self._progress.answers.get(name_of(label)):
            self._progress.answers[name_of(label)], self._progress.tallies = list(answers), {}

    def _count(self, draws: int, evaluations: int) -> None:
        self.spent, self.evaluations = self.spent + draws, self.evaluations + evaluations
        self._advanced(self.spent)


def name_of(label: int | None) -> str:
    return "accepted" if label is None else f"class {label}"


def stream_of(stage: int, label: int | None) -> tuple[int, ...]:
    return (stage, 1 << 31) if label is None else (stage, label)


def _proposals(fitted: dict[int | None, Fitted]) -> dict[int | None, Mixture]:
    return {label: own.proposal for label, own in fitted.items() if own.proposal is not None}


def _screening_hits(
    uniform: Uniform, labeller: DrawLabeller, draws: int
) -> tuple[np.ndarray, dict[int, np.ndarray]]:
    """Each label's number of hits in uniform draws, and the numbers of the first ones, among some others."""
    hits, kept = np.zeros(labeller.classes + 1, np.int64), defaultdict[int, list[np.ndarray]](list)
    for batch in labeller.draw(uniform, draws):
        for label in np.flatnonzero(batch.counts).tolist():
            # Near ties come late, and may have been drawn before the hits that are kept so far.
            if hits[label] < _MOST_FOUND or not isinstance(batch.numbers, int):
                kept[label].append(batch.numbers_of(label, _MOST_FOUND) + uniform.first)
        hits += batch.counts
    return hits, {label: np.concatenate(parts) for label, parts in kept.items()}
