"""Which of several models to prefer, or why none can be, in plain words."""

import math
from collections.abc import Iterator, Mapping

from edcap_dist.core.values import listed
from edcap_dist.report.formatting import percent, portion, span
from edcap_dist.report.measures import Measures
from edcap_dist.report.ranking import Ranking

# Smaller differences in recall, or in the share of corrupted rows that get an answer, are not worth a sentence.
_NOTABLE = 0.05


def best_first(reports: Mapping[str, Measures]) -> list[str]:
    """The ranked models, and then the others: those that reject, those that do not, and the unfinished."""
    ranks = Ranking(reports).ranks

    def place(name: str) -> tuple[float, ...]:
        report = reports[name]
        excess = (report.log10_excess or 0) if name in ranks else 0
        never_rejects = 2 if report.never_rejects is None else report.never_rejects
        return ranks.get(name, math.inf), excess, never_rejects, -(report.recall or 0)

    return sorted(reports, key=place)


def conclusion(reports: Mapping[str, Measures]) -> list[str]:
    """The answer, and then the sentences that support or qualify it."""
    ranking = Ranking(reports)
    ranked = [name for name in best_first(reports) if name in ranking.ranks]
    rejecting = [name for name, report in reports.items() if not report.never_rejects]
    # A region that is too small to measure is still smaller than the whole grid.
    if len(rejecting) == 1 and rejecting == ranking.measured and not reports[rejecting[0]].recall_flaw:
        ranked = rejecting
    if not ranked:
        return [*_none_preferred(ranking), *_by_corrupted_rows(reports, None)]
    best = ranked[0]
    return [
        *_preferred(reports, ranking, ranked),
        *_by_corrupted_rows(reports, best),
        _cost(reports, best),
        *(_unranked(ranking) if len(rejecting) > 1 else ()),
    ]


def _none_preferred(ranking: Ranking) -> Iterator[str]:
    if all(reason.brief == "never rejects" for reason in ranking.unranked.values()):
        yield "No model can be preferred, because none of them ever rejects."
        yield "Each gives an answer to nonsense. Put them behind guards, and compare those."
    else:
        yield "No model can be preferred by what it accepts."
        yield from _unranked(ranking)


def _preferred(reports: Mapping[str, Measures], ranking: Ranking, ranked: list[str]) -> Iterator[str]:
    best, *others = ranked
    tied = [name for name in ranked if ranking.ranks.get(name) == ranking.ranks.get(best)]
    if len(tied) > 1:
        yield f"{listed(tied)} accept least at a comparable cost on real rows, and are too close to tell apart."
    elif others:
        yield f"{best} accepts least at a comparable cost on real rows."
    elif all(report.never_rejects for name, report in reports.items() if name != best):
        yield f"{best} accepts least: no other model here rejects at all."
    else:
        yield f"{best} is the only model that can be ranked, so it has not been shown to beat the others."
    yield _accepted(reports[best], best if len(tied) > 1 else "It")
    if others:
        own, other = (span(*reports[name].excess_interval or ()) for name in ranked[:2])
        yield (
            f"Its Excess is {own}, against {other} for {others[0]}. That is the empty cells of the grid that a class"
            " gets for each cell with its data, summed over the classes."
        )


def _accepted(report: Measures, subject: str) -> str:
    is_rough, grid = report.acceptance.is_rough, report.grid
    part = (
        f"at most {portion(report.accepted_bound, grid)}"
        if is_rough
        else portion(report.acceptance.share, grid)
    )
    return f"{subject} accepts {part}{'' if grid.has_edges else ', which spans the range of each feature'}."


def _cost(reports: Mapping[str, Measures], best: str) -> str:
    report, highest = reports[best], max(reports, key=lambda name: reports[name].recall or 0)
    own, other = report.recall or 0, reports[highest].recall or 0
    text = (
        "It"
        if report.test_accepted is None
        else f"It answers {percent(report.test_accepted)} of the real rows, and"
    )
    text += f" has a recall of {own:.2f}"
    if other - own > _NOTABLE:
        return f"{text}. That is a real cost: {highest} has {other:.2f}."
    return f"{text}, against {other:.2f} for {highest}." if f"{other:.2f}" != f"{own:.2f}" else f"{text}."


def _by_corrupted_rows(reports: Mapping[str, Measures], best: str | None) -> Iterator[str]:
    """They need no grid and lie mostly outside it, so they can disagree with the ranks."""
    shares = {
        name: each.corrupted_share for name, each in reports.items() if each.corrupted_share is not None
    }
    recalls = {name: each.recall or 0 for name, each in reports.items()}
    # A model that loses real rows rejects their corrupted copies too, which is no merit.
    least_recall = (max(recalls.values()) if best is None else recalls[best]) - _NOTABLE
    if not (rivals := [name for name in shares if recalls[name] >= least_recall]):
        return
    fewest, most = min(rivals, key=shares.__getitem__), max(shares, key=shares.__getitem__)
    shown, of = (
        {name: percent(each) for name, each in shares.items()},
        "of the corrupted rows (real ones with a mistake put in)",
    )
    if best not in shares:
        if shares[most] - shares[fewest] > _NOTABLE:
            yield f"Still, {fewest} answers {shown[fewest]} {of}, against {shown[most]} for {most}."
            yield from [_cost(reports, fewest)] if reports[fewest].recall is not None else []
    elif shares[best] - shares[fewest] > _NOTABLE:
        yield f"However, it answers {shown[best]} {of}, against {shown[fewest]} for {fewest}."
    elif shares[most] - shares[best] > _NOTABLE:
        yield f"It answers {shown[best]} {of}, against {shown[most]} for {most}."


def _unranked(ranking: Ranking) -> Iterator[str]:
    names: dict[str, list[str]] = {}
    for name, reason in ranking.unranked.items():
        names.setdefault(reason.brief, []).append(name)
    if names:
        yield f"Not ranked: {'; '.join(f'{listed(each)} ({reason})' for reason, each in names.items())}."
