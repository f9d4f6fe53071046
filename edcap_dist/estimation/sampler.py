"""The sample itself, by multiple importance sampling. It grows in rounds, and each proposal keeps its planned share."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from edcap_dist.engines.lists import CellList
from edcap_dist.estimation.annealing import RUN_DRAWS, Annealer
from edcap_dist.estimation.enclosure import Enclosure
from edcap_dist.estimation.intervals import Enclosed, Hits, Sample, WeightSums
from edcap_dist.estimation.labelling import DrawLabeller, are_among, places_by_label
from edcap_dist.estimation.plan import Plan, name_of, stream_of
from edcap_dist.estimation.progress import Tally
from edcap_dist.estimation.proposals import Proposal, Uniform, relative
from edcap_dist.estimation.tasks import CHECK, ENCLOSED, GUIDED, UNIFORM, Tasks

# Each draw from an enclosure is weighed under all its ellipsoids, so past a few it gets fewer.
_ENCLOSED_SHARE, _FEW_ELLIPSOIDS = 0.1, 10
# What a draw is worth in annealing, in independent cells of the region. It only decides how sources share a cell.
_WORTH_OF_ANNEALING = 1e-3
_UNIFORM, _ENCLOSED = "uniform", "enclosed"

Totals = tuple[list[float], dict[int, WeightSums]]  # as in a tally


@dataclass(frozen=True)
class Weigher:
    """Weighs hits as if each proposal had just its planned draws."""

    plan: Plan
    uniform_weight: float  # the logarithm of the cells for each uniform draw

    def sources(self, label: int) -> list[int | None]:
        """The proposals whose draws count for a class."""
        return [each for each in (None, label) if each in self.plan.proposals]

    def log_weights(self, label: int, cells: np.ndarray | CellList) -> np.ndarray:
        """The balance heuristic: a hit weighs 1 / the expected number of times that any source draws its cell."""
        plan, logs = (
            self.plan,
            np.full(cells.count if isinstance(cells, CellList) else cells.shape[1], -self.uniform_weight),
        )
        for source in self.sources(label):
            each: np.ndarray | float
            if source is None:
                each = math.log(_WORTH_OF_ANNEALING) - plan.log_accepted
            else:
                each = plan.proposals[source].log_probability(cells)
            logs = np.logaddexp(logs, each + math.log(plan.guided_draws[source]))
        return -logs


def enclosed_draws(enclosure: Enclosure | None, shape: np.ndarray, samples: int) -> int:
    """0 if uniform draws could cover the enclosure as densely."""
    if enclosure is None:
        return 0
    draws = math.ceil(samples * _ENCLOSED_SHARE * min(1, _FEW_ELLIPSOIDS / enclosure.ellipsoids))
    return draws * (enclosure.log_cells <= Uniform(shape).log_cells + math.log(draws / samples))


class Sampler:
    """Adds draws to the tallies. Which cells they are depends neither on the workers nor on any interruption."""

    def __init__(
        self,
        tasks: Tasks,
        classes: int,
        plan: Plan,
        enclosure: Enclosure | None,
        for_enclosure: int,
        tallies: dict[str, Tally],
    ) -> None:
        self._tasks, self._classes, self._enclosure, self._tallies = tasks, classes, enclosure, tallies
        self._log_cells = Uniform(tasks.shape).log_cells
        self._weigher = Weigher(plan, self._log_cells - math.log(plan.uniform_draws))
        self._shared = tasks.executor.share(self._weigher)
        self._planned = {name_of(label): draws for label, draws in plan.guided_draws.items()}
        self._planned |= {_ENCLOSED: for_enclosure} if for_enclosure else {}
        self._planned[_UNIFORM] = plan.uniform_draws
        self._members: dict[
            int, np.ndarray
        ] = {}  # the weights that some known cells of each class would have
        for name in self._planned:
            tallies.setdefault(name, Tally())

    @property
    def draws(self) -> int:
        return sum(self._tallies[name].draws for name in self._planned)

    @property
    def evaluations(self) -> int:
        return sum(self._tallies[name].evaluations for name in self._planned)

    def extend(self, draws: int, advanced: Callable[[], None]) -> None:
        """Draw until the sample has so many. `advanced` is called whenever a tally has grown."""
        tasks, tallies, planned = self._tasks, self._tallies, sum(self._planned.values())
        # Rounding up keeps a guided hit from weighing more than a uniform one.
        stops = {name: -(-own * draws // planned) for name, own in self._planned.items() if name != _UNIFORM}
        uniform = tallies[_UNIFORM]
        left = max(1, draws - sum(stops.values())) - uniform.draws
        waiting = {
            _UNIFORM: tasks.uniform(partial(_hits, self._shared, None), uniform.following, left, UNIFORM)
        }
        for label in self._weigher.plan.proposals:
            name, stream = name_of(label), stream_of(GUIDED, label)
            work, most = partial(_guided_hits, self._shared, label), None
            if label is None:
                work, most = partial(_annealed_hits, self._shared), RUN_DRAWS
            waiting[name] = tasks.keyed(work, tallies[name].draws, stops[name], stream, label, most)
        if self._enclosure is not None and _ENCLOSED in stops:
            work = partial(_enclosed_sizes, self._enclosure)
            waiting[_ENCLOSED] = tasks.keyed(work, tallies[_ENCLOSED].draws, stops[_ENCLOSED], (ENCLOSED,))
        named = [(name, task) for name, own in waiting.items() for task in own]
        for (name, task), result in zip(named, tasks.in_order([task for _, task in named]), strict=True):
            totals, sums = result.answer
            tallies[name].add(Tally(task.draws, result.evaluations, totals, sums, task.following))
            advanced()

    def sample(self) -> Sample:
        uniform, weigher = self._tallies[_UNIFORM], self._weigher
        weight, labels = self._log_cells - math.log(uniform.draws), []
        for label, count in enumerate(uniform.totals):
            if label == self._classes or not (sources := list(map(name_of, weigher.sources(label)))):
                labels.append(Hits(WeightSums.of_equal(int(count), weight)))
                continue
            guided = sum((self._sums(name, label) for name in sources), WeightSums())
            draws = sum(self._tallies[name].draws for name in sources)
            own = Hits(self._sums(_UNIFORM, label), guided, draws)
            labels.append(own.annealed(weight) if None in weigher.plan.proposals else own)
        self._weigh_members([label for label, hits in enumerate(labels) if hits.may_neglect])
        for label, hits in enumerate(labels):
            if hits.may_neglect:
                labels[label] = hits.checked_against(self._members[label] + self._log_scale(_UNIFORM))
        enclosed = None
        if self._enclosure is not None and _ENCLOSED in self._planned:
            tally = self._tallies[_ENCLOSED]
            enclosed = Enclosed(tally.totals, self._enclosure.log_cells - math.log(tally.draws))
        elif None in weigher.plan.proposals:
            # Nothing limits the weight of a family of walkers, so a bound for any shape rests on the uniform draws.
            enclosed = Enclosed(uniform.totals, weight)
        return Sample(labels, uniform.draws, weight, enclosed)

    def _log_scale(self, name: str) -> float:
        return math.log(self._planned[name] / self._tallies[name].draws)

    def _sums(self, name: str, label: int) -> WeightSums:
        return self._tallies[name].sums.get(label, WeightSums()).scaled(self._log_scale(name))

    def _weigh_members(self, labels: list[int]) -> None:
        tasks, labels = self._tasks, [label for label in labels if label not in self._members]
        works = (
            partial(_weights_if_drawn, self._shared, label, tasks.known.members(label)) for label in labels
        )
        results = tasks.in_order([tasks.one(work, 0, (CHECK,)) for work in works])
        self._members |= {label: result.answer for label, result in zip(labels, results, strict=True)}


def _hits(
    shared: Callable[[], Weigher], only: int | None, proposal: Proposal, labeller: DrawLabeller, draws: int
) -> Totals:
    """Each label's number of hits, and the weights of those whose class has a proposal."""
    hits, sums = np.zeros(labeller.classes + 1, np.int64), defaultdict[int, WeightSums](WeightSums)
    weigher = shared()
    weighed = (
        {label for label in range(labeller.classes) if weigher.sources(label)} if only is None else {only}
    )
    for batch in labeller.draw(proposal, draws):
        hits += batch.counts
        for label in weighed.intersection(np.flatnonzero(batch.counts).tolist()):
            sums[label] += WeightSums.of(weigher.log_weights(label, batch.hits(label)))
    return hits.astype(float).tolist(), dict(sums)


def _guided_hits(
    shared: Callable[[], Weigher], label: int | None, labeller: DrawLabeller, draws: int
) -> Totals:
    """A class's draws count for it alone, so that many classes cost no more."""
    return [], _hits(shared, label, shared().plan.proposals[label], labeller, draws)[1]


def _annealed_hits(shared: Callable[[], Weigher], labeller: DrawLabeller, draws: int) -> Totals:
    """For each class, the weight of each family of walkers."""
    weigher, sums = shared(), {}
    plan = weigher.plan
    assert plan.gate is not None
    cells, _, weights, families = Annealer(plan.gate, plan.proposals[None], labeller).run(draws)
    weights += math.log(_WORTH_OF_ANNEALING) - plan.log_accepted
    unknown = np.flatnonzero(~are_among(labeller.known, cells))
    labeller.evaluations += len(unknown)
    for label, places in places_by_label(labeller.label(cells[:, unknown])).items():
        if label < labeller.classes:
            own = unknown[places]
            logs = weights[own] + weigher.log_weights(label, cells[:, own])
            by_family = np.bincount(families[own], relative(logs, logs.max()))
            sums[label] = WeightSums.of(np.log(by_family[by_family > 0]) + logs.max())
    return [], sums


def _weights_if_drawn(shared: Callable[[], Weigher], label: int, cells: np.ndarray, *_: object) -> np.ndarray:
    return shared().log_weights(label, cells)


def _enclosed_sizes(enclosure: Enclosure, labeller: DrawLabeller, draws: int) -> Totals:
    """An unbiased size for each class, in units of the most that a hit can weigh."""
    sizes = np.zeros(labeller.classes + 1)
    for cells, labels, *_ in labeller.draw(enclosure.proposal, draws):
        accepted = cells.device.positions(labels < labeller.classes)
        logs = enclosure.proposal.log_probability(cells.at(accepted)) + enclosure.log_cells
        sizes += np.bincount(cells.device.to_host(labels[accepted]), np.exp(-logs), len(sizes))
    return sizes.tolist(), {}
