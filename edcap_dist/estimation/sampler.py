"""Spends an estimate's draws: on a uniform survey, on a pilot for each rare class, and on the sample itself."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from edcap_dist.core.grid import Grid
from edcap_dist.estimation.enclosure import Enclosure
from edcap_dist.estimation.intervals import Enclosed, Hits, Sample, WeightSums
from edcap_dist.estimation.labelling import DrawLabeller, Known, places_by_label
from edcap_dist.estimation.pilot import Leads, fit_proposal
from edcap_dist.estimation.proposals import Proposal, Uniform
from edcap_dist.runtime.executor import Executor
from edcap_dist.scanning.worker import Worker

_KEPT_HITS = 256
_NO_KEYS = np.empty(0, np.int64)

_SURVEY_SHARE, _LONGEST_SURVEY = 0.08, 1 << 20
_PILOT_SHARE, _SHORTEST_PILOT = 0.35, 50
_LEAST_UNIFORM_SHARE = 0.25
# A class needs no proposal if it has this share of the box, or this much of an even share.
_COMMON, _COMMON_AMONG_MANY, _SURE_HITS = 0.05, 0.3, 5
_TASK_VALUES, _FEWEST_TASK_DRAWS, _MOST_TASKS = 1 << 19, 1 << 13, 2048
_MOST_FOUND = 2000
# Each draw from an enclosure is weighed under all its ellipsoids, so past a few it gets fewer.
_ENCLOSED_SHARE, _FEW_ELLIPSOIDS = 0.1, 10
_SURVEY, _PILOT, _UNIFORM, _GUIDED, _CHECK, _ENCLOSED = range(6)


class Done(NamedTuple):
    seed: tuple[int, ...]
    answer: Any
    draws: int
    evaluations: int
    engine: str


@dataclass(frozen=True)
class Sampling:
    seed: tuple[int, ...]
    draws: int
    shape: np.ndarray
    known: Callable[[], Mapping[int | None, np.ndarray]]  # gives `Known.keys()`
    label: int | None  # if it counts one alone

    def __call__(self, worker: Worker) -> Done:
        rng = np.random.default_rng(np.random.SeedSequence(self.seed[0], spawn_key=self.seed[1:]))
        with DrawLabeller(worker, self.shape, self.known().get(self.label, _NO_KEYS), rng) as probe:
            answer = self.answer(probe)
        return Done(
            self.seed,
            answer,
            probe.draws,
            probe.evaluations,
            f"{worker.engine.name} ({worker.engine.device})",
        )

    def answer(self, probe: DrawLabeller) -> Any:
        raise NotImplementedError


@dataclass(frozen=True)
class ScreeningDraws(Sampling):
    """Uniform draws. The answer has, for each label that came up, its hits and the first few of their cells."""

    def answer(self, probe: DrawLabeller) -> dict[int, tuple[int, np.ndarray]]:
        found: dict[int, tuple[int, np.ndarray]] = {}
        for cells, labels in probe.draw(Uniform(self.shape), self.draws):
            for label, chosen in places_by_label(labels).items():
                hits, kept = found.get(label, (0, cells[:, :0]))
                more = cells[:, chosen[: _KEPT_HITS - kept.shape[1]]]
                found[label] = hits + len(chosen), np.hstack([kept, more])
        return found


@dataclass(frozen=True)
class Pilot(Sampling):
    label: int
    leads: Leads

    def answer(self, probe: DrawLabeller) -> Proposal | None:
        return fit_proposal(probe, self.label, self.leads, self.draws)


@dataclass(frozen=True)
class Guide:
    """A class's proposal, frozen, with all the draws that it gets."""

    proposal: Proposal
    draws: int
    uniform_weight: float  # the logarithm of the cells for each uniform draw

    def log_weights(self, cells: np.ndarray) -> np.ndarray:
        """A hit weighs 1 / the expected number of times that its cell is drawn, by either kind of draw."""
        return -np.logaddexp(
            self.proposal.log_probability(cells) + math.log(self.draws), -self.uniform_weight
        )


Guides = Callable[[], Mapping[int, Guide]]


@dataclass(frozen=True)
class GuidedDraws(Sampling):
    """They count for their own class alone, so the cost of weighing does not grow with the classes."""

    label: int
    guides: Guides

    def answer(self, probe: DrawLabeller) -> WeightSums:
        guide = self.guides()[self.label]
        batches = probe.draw(guide.proposal, self.draws)
        hits = (cells.compress(labels == self.label, axis=1) for cells, labels in batches)
        return sum((WeightSums.of(guide.log_weights(cells)) for cells in hits), WeightSums())


@dataclass(frozen=True)
class UniformDraws(Sampling):
    """They count for every label. The answer has each label's hits, and tallies for those with a guide."""

    labels: int
    guides: Guides

    def answer(self, probe: DrawLabeller) -> tuple[np.ndarray, dict[int, WeightSums]]:
        hits, tallies = np.zeros(self.labels, np.int64), defaultdict[int, WeightSums](WeightSums)
        guides = self.guides()
        for cells, labels in probe.draw(Uniform(self.shape), self.draws):
            counts = np.bincount(labels, minlength=self.labels)
            hits += counts
            for label in guides.keys() & np.flatnonzero(counts).tolist():
                tallies[label] += WeightSums.of(
                    guides[label].log_weights(cells.compress(labels == label, axis=1))
                )
        return hits, tallies


@dataclass(frozen=True)
class Weighing(Sampling):
    """No draws. The answer has the weights that these cells would have had."""

    label: int
    guides: Guides
    cells: np.ndarray

    def answer(self, probe: DrawLabeller) -> np.ndarray:
        return self.guides()[self.label].log_weights(self.cells)


@dataclass(frozen=True)
class EnclosedDraws(Sampling):
    """The answer has an unbiased size for each class, in units of the most that a hit can weigh."""

    classes: int
    enclosure: Enclosure

    def answer(self, probe: DrawLabeller) -> np.ndarray:
        sizes, proposal = np.zeros(self.classes), self.enclosure.proposal
        for cells, labels in probe.draw(proposal, self.draws):
            accepted = labels < self.classes
            logs = proposal.log_probability(cells[:, accepted]) + self.enclosure.log_cells
            sizes += np.bincount(labels[accepted], np.exp(-logs), self.classes)
        return sizes


class Sampler:
    """How the work is cut into tasks depends on the draws alone, so any workers give the same result."""

    def __init__(
        self,
        executor: Executor,
        grid: Grid,
        classes: int,
        known: Known,
        seed: int,
        advanced: Callable[[int], None],
    ) -> None:
        self._executor, self._classes, self._known = executor, classes, known
        self._shape, self._seed, self._advanced = np.array(grid.shape, float)[:, None], seed, advanced
        self._keys = executor.share(known.keys())
        self._spent = self.evaluations = 0
        self.engines: set[str] = set()

    def sample(self, draws: int, enclosure: Enclosure | None = None) -> Sample:
        enclosed = self._enclosed(enclosure, draws) if enclosure else None
        leads, common = self._survey(min(int(_SURVEY_SHARE * draws), _LONGEST_SURVEY))
        proposals = self._pilot(leads, int(_PILOT_SHARE * draws))
        common += sum(lead.found.size > 0 for label, lead in leads.items() if label not in proposals)
        rare_share = min(1 - _LEAST_UNIFORM_SHARE, len(proposals) / max(1, len(proposals) + common))
        each = int((draws - self._spent) * rare_share / max(1, len(proposals)))
        sample = self._weigh(proposals, each, draws - self._spent - each * len(proposals))
        return replace(sample, enclosed=enclosed)

    def _enclosed(self, enclosure: Enclosure, samples: int) -> Enclosed | None:
        """None if uniform draws could cover the enclosure as densely."""
        draws = math.ceil(samples * _ENCLOSED_SHARE * min(1, _FEW_ELLIPSOIDS / enclosure.ellipsoids))
        if enclosure.log_cells > Uniform(self._shape).log_cells + math.log(draws / samples):
            return None
        tasks = [
            EnclosedDraws(*part, self._shape, self._keys, None, self._classes, enclosure)
            for part in self._parts(draws, _ENCLOSED)
        ]
        return Enclosed(np.sum(self._perform(tasks), axis=0).tolist(), enclosure.log_cells - math.log(draws))

    def _survey(self, draws: int) -> tuple[dict[int, Leads], int]:
        """The leads of the classes that need a proposal, and the number of classes that do not."""
        answers = self._perform(
            [ScreeningDraws(*part, self._shape, self._keys, None) for part in self._parts(draws, _SURVEY)]
        )
        enough = max(_SURE_HITS, draws * min(_COMMON, _COMMON_AMONG_MANY / self._classes))
        leads, common = {}, 0
        for label in range(self._classes):
            parts = [answer[label] for answer in answers if label in answer]
            hits = sum(count for count, _ in parts)
            if hits >= enough:
                common += 1
            elif (anchors := self._known.anchors(label)).size or hits:
                found = np.hstack([anchors[:, :0], *(cells for _, cells in parts)])[:, :_MOST_FOUND]
                leads[label] = Leads(anchors, found, draws * found.shape[1] / hits if hits else draws)
        return leads, common

    def _pilot(self, leads: dict[int, Leads], draws: int) -> dict[int, Proposal]:
        each = draws // max(1, len(leads))
        tasks = [
            Pilot((self._seed, _PILOT, label), each, self._shape, self._keys, label, lead)
            for label, lead in leads.items()
            if each >= _SHORTEST_PILOT
        ]
        answers = zip(tasks, self._perform(tasks), strict=True)
        return {task.label: proposal for task, proposal in answers if proposal is not None}

    def _weigh(self, proposals: dict[int, Proposal], each: int, uniform_draws: int) -> Sample:
        shape, keys = self._shape, self._keys
        weight = Uniform(shape).log_cells - math.log(uniform_draws)
        guides = self._executor.share({label: Guide(proposals[label], each, weight) for label in proposals})
        uniform = [
            UniformDraws(*part, shape, keys, None, self._classes + 1, guides)
            for part in self._parts(uniform_draws, _UNIFORM)
        ]
        guided = [
            GuidedDraws(*part, shape, keys, label, guides)
            for label in proposals
            for part in self._parts(each, _GUIDED, label)
        ]
        answers = self._perform([*uniform, *guided])
        counts, tallies = zip(*answers[: len(uniform)], strict=True)
        labels = [Hits(WeightSums.of_equal(hits, weight)) for hits in np.sum(counts, axis=0).tolist()]
        own = dict.fromkeys(proposals, WeightSums())
        for task, tally in zip(guided, answers[len(uniform) :], strict=True):
            own[task.label] += tally
        for label, tally in own.items():
            labels[label] = Hits(
                sum((part[label] for part in tallies if label in part), WeightSums()), tally, each
            )
        checks = [
            Weighing((self._seed, _CHECK, label), 0, shape, keys, label, guides, self._known.members(label))
            for label in proposals
            if labels[label].may_neglect
        ]
        for check, weights in zip(checks, self._perform(checks), strict=True):
            labels[check.label] = labels[check.label].checked_against(weights)
        return Sample(labels, uniform_draws, weight)

    def _parts(self, draws: int, *stage: int) -> Iterable[tuple[tuple[int, ...], int]]:
        """The seed and the draws of each task."""
        usual = max(_FEWEST_TASK_DRAWS, min(_TASK_VALUES // len(self._shape), 8 * _FEWEST_TASK_DRAWS))
        count = min(math.ceil(draws / usual), _MOST_TASKS)
        return [((self._seed, *stage, part), (draws + part) // count) for part in range(count)]

    def _perform(self, tasks: Sequence[Sampling]) -> list[Any]:
        """The answers, in the order of the tasks."""
        answers = {}
        with closing(self._executor.map(tasks)) as finished:
            for done in finished:
                answers[done.seed] = done.answer
                self._spent += done.draws
                self.evaluations += done.evaluations
                self.engines.add(done.engine)
                self._advanced(self._spent)
        return [answers[task.seed] for task in tasks]
