"""Whether a model answers more corrupted rows than its baseline did."""

from collections.abc import Iterator

from edcap_dist.core.values import listed
from edcap_dist.report.rows import by_kind, grouped
from edcap_dist.store.findings import OUTLIERS, Checks, Trial

# A refit moves every share a little. These rises, of a kind's share and of one case's, are no longer that.
_KIND_RISE, _CASE_RISE, _CHANCE = 0.1, 0.5, 0.001


def regressions(own: Checks, baseline: Checks, tolerance: float) -> Iterator[tuple[bool, str]]:
    """A gate's results: whether each is passed, and why."""
    kinds, earlier = by_kind(own), by_kind(baseline)
    if OUTLIERS in earlier and own.outliers_fingerprint != baseline.outliers_fingerprint:
        yield False, "the baseline was tried on outliers that this model was not. Give the same outliers"
        del earlier[OUTLIERS]
    pairs = [(kinds[kind], earlier[kind], _KIND_RISE) for kind in kinds if kind in earlier]
    if not pairs:
        if kinds or earlier:
            yield True, "corrupted rows were not compared, since one report is from an earlier version"
        return
    # A mistake in one column hardly moves its kind's share. Cases pair by position, since an array has no names.
    earlier_cases = grouped(baseline.corruptions)
    for kind, cases in grouped(own.corruptions).items():
        if 1 < len(cases) == len(earlier_cases.get(kind, ())):
            pairs += [(now, then, _CASE_RISE) for now, then in zip(cases, earlier_cases[kind], strict=True)]
    worse = [
        f"{now.case or now.kind} ({now.accepted:,} of {now.rows:,}, against {then.accepted:,} of {then.rows:,})"
        for now, then, rise in pairs
        if now.share - then.share > rise + tolerance and _chance_of(now, then) < _CHANCE
    ]
    if worse:
        yield False, f"it answers more corrupted rows than the baseline: {listed(worse)}"
    else:
        yield True, "it answers no kind of corrupted row clearly more often than the baseline"


def _chance_of(now: Trial, then: Trial) -> float:
    """Fisher's exact test: the chance that so many of all the answers fall to the first of two like models."""
    # Imported here, since it is slow to load and only a rise needs it.
    from scipy.stats import fisher_exact

    table = [[each.accepted, each.rows - each.accepted] for each in (now, then)]
    return float(fisher_exact(table, alternative="greater").pvalue)
