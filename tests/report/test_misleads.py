"""One test for each known way in which the bare criterion misleads. All look at the default output."""

import json
from collections import defaultdict

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import train_test_split
from sklearn.tree import DecisionTreeClassifier

import edcap_dist as ed
from tests.report.models import (
    LOW,
    ON_IRIS,
    REJECT,
    SPAN,
    X_TEST,
    Y_TEST,
    X,
    Y,
    honest_only_at_centres,
    near_means,
    near_rows,
)


def said(report, topic):
    """The finding's text, which the terminal, the notebook and the JSON must all have."""
    [finding] = [
        each for each in json.loads(json.dumps(report.to_dict()))["verdict"] if each["topic"] == topic
    ]
    assert finding["text"] in repr(report) and f'data-topic="{topic}"' in report._repr_html_()
    return finding["text"]


def test_models_that_never_reject_are_named_and_not_ranked():
    largest = np.argmax(ed.scan(near_means(np.inf), **ON_IRIS).per_class.training_cells)
    models = {
        "constant": lambda points: np.full(len(points), largest),
        "tree": DecisionTreeClassifier(random_state=0).fit(X, Y),
        "ridge": RidgeClassifier().fit(X, Y),
        "gated": near_means(0.45),
    }
    compared = ed.compare(models, **ON_IRIS)
    assert compared["constant"].excess < min(compared["tree"].excess, compared["ridge"].excess)
    assert compared.ranks == {"gated": 1} and compared.table["rank"].isna().tolist() == [
        True,
        True,
        True,
        False,
    ]
    assert said(compared["tree"], "never-rejects").startswith("Never rejects: it accepts the whole box")
    assert [line.split("|")[1].strip() for line in repr(compared).splitlines()[-4:-1]] == ["100%"] * 3
    assert "never-rejects" not in compared["gated"].verdict.warnings
    assert "No cell has the classes" in said(compared["constant"], "empty-classes")


def test_rejecting_everything_scores_no_excess_and_gains_nothing():
    models = {"none": near_means(0), "few": near_means(0.12), "most": near_means(0.45)}
    compared = ed.compare(models, **ON_IRIS)
    assert compared["none"].excess == 0 and compared["few"].excess < compared["most"].excess
    assert compared.ranks == {"most": 1}
    assert "held-out recall of 0.00" in said(compared["none"], "rejects-all")
    assert f"only {np.mean(models['few'](X_TEST) == Y_TEST):.2f}" in said(compared["few"], "low-recall")
    assert not compared["none"].gate(max_excess=5, min_recall=0.8)
    with pytest.raises(ed.InputError, match="needs min_recall"):
        compared["none"].gate(max_excess=5)
    untested = ed.scan(models["few"], X, Y, reject_label=REJECT)
    assert f"right on {100 * np.mean(models['few'](X) == Y):.3g}% of its training" in said(
        untested, "no-recall"
    )


def test_training_rows_do_not_pass_for_held_out_ones():
    assert "not held-out" in said(ed.scan(near_rows(0.01), **ON_IRIS | {"test": (X, Y)}), "no-recall")


def test_rejecting_only_near_the_centres_is_caught():
    honest = near_means(0.45)
    compared = ed.compare({"honest": honest, "sly": honest_only_at_centres(honest, 7)}, **ON_IRIS, cells=7)
    honest, sly = compared.values()
    assert sly.excess == honest.excess and sly.recall >= honest.recall
    assert "far more than of the cells" in said(sly, "off-centre") and "off-centre" in sly.verdict.warnings
    assert "agrees with the grid" in said(honest, "off-centre") and not honest.verdict.warnings
    assert compared.ranks == {"honest": 1}
    limits = {"max_excess": 1.1 * honest.excess, "min_recall": 0.8}
    assert honest.gate(**limits) and not sly.gate(**limits) and not sly.gate(baseline=honest)


def test_deficit_is_split_by_cause():
    def model(points):
        return np.where(points[:, 1] > 3.8, REJECT, near_rows(0.15)(points))

    cells = 5
    rows_in = defaultdict(list)
    for row, label in zip(X, Y, strict=True):
        rows_in[tuple(np.minimum((row - LOW) / SPAN * cells, cells - 1).astype(int)), label].append(row)
    expected = pd.DataFrame(0, range(3), ["shared", "missed_centres", "real_misses"])
    for (cell, label), rows in rows_in.items():
        [given] = model(LOW + (np.array([cell]) + 0.5) / cells * SPAN)
        if given != label:
            all_right = (model(np.array(rows)) == label).all()
            cause = "shared" if (cell, given) in rows_in else "missed_centres" if all_right else "real_misses"
            expected.loc[label, cause] += 1
    report = ed.scan(model, **ON_IRIS, cells=cells)
    assert expected.sum().all() and report.deficit_causes.to_dict() == expected.to_dict()
    assert f"{expected.missed_centres.sum()} missed only the centre" in said(report, "deficit")


def test_the_default_grid_is_one_that_new_rows_fall_in(shared):
    seeds = ed.read_table(shared / "tables" / "seeds_dataset.txt")
    assert ed.advise(seeds.X, seeds.y).cells == 4
    advised, held_out = [], []
    for seed in range(10):
        rows, new, labels, new_labels = train_test_split(
            seeds.X, seeds.y, test_size=0.2, stratify=seeds.y, random_state=seed
        )
        advice = ed.advise(rows, labels)
        known = set(zip(map(tuple, advice.grid.locate(rows)), labels, strict=True))
        held_out.append(
            np.mean(
                [each in known for each in zip(map(tuple, advice.grid.locate(new)), new_labels, strict=True)]
            )
        )
        advised.append(advice.fit.coverage)
    assert np.mean(advised) == pytest.approx(np.mean(held_out), abs=0.06) and np.mean(held_out) > 0.5


def test_a_grid_too_fine_for_the_rows_is_named():
    default, fine = ed.scan(near_means(0.45), **ON_IRIS), ed.scan(near_means(0.45), **ON_IRIS, cells=20)
    assert default.grid.shape == (7,) * 4 and "advised grid has 7 cells" in repr(default)
    assert "finer than the rows can fill" in said(fine, "fine-grid") and "finer" not in repr(default)


def test_excess_claims_nothing_about_local_attacks(tmp_path):
    tight, loose = near_rows(0.04), near_means(0.6)
    compared = ed.compare({"tight": tight, "loose": loose}, X, Y, reject_label=REJECT)
    probed = [ed.attack(each, X, Y, method="one-feature", reject_label=REJECT) for each in (tight, loose)]
    assert compared["tight"].excess < compared["loose"].excess and probed[0].correct[0] < probed[1].correct[0]
    assert "Only an attack shows" in said(compared["tight"], "scope")
    compared["loose"].to_html(page := tmp_path / "audit.html")
    assert "says nothing of small changes" in page.read_text()


def test_odd_columns_and_values_do_not_move_excess_unseen():
    def ignoring_the_rest(points):
        return near_means(0.45)(np.asarray(points)[:, :4].astype(float))

    def scan(rows, **more):
        return ed.scan(ignoring_the_rest, rows, Y, cells=7, reject_label=REJECT, **more)

    plain = scan(X)
    assert scan(np.column_stack([X, np.ones(len(X))])).excess == plain.excess
    with_flag = scan(np.column_stack([X, Y == 0]))
    assert with_flag.grid.shape[-1] == 2 and with_flag.cells == 2 * plain.cells

    gap, typo = X.copy(), X.copy()
    gap[3, 2], typo[3, 2] = np.nan, 51
    with_gap = scan(gap)
    assert with_gap.grid.shape == (7, 7, 8, 7) and with_gap.rejected_cells == plain.rejected_cells + 7**3
    assert "Dropped 1 row" in repr(scan(gap, drop_missing=True))
    stretched = scan(typo)
    assert stretched.excess < plain.excess and "outliers" in stretched.verdict.warnings
    assert f"x3 {50 / 5.9:.1f} times (1 row, up to 51)" in said(stretched, "outliers")
    assert "outliers" not in plain.verdict.warnings


def test_held_out_rows_outside_the_box_are_counted():
    shifted = X_TEST + np.array([2, 0, 0, 0])
    outside = np.sum(((shifted < LOW) | (shifted > LOW + SPAN)).any(axis=1))
    report = ed.scan(near_means(0.45), **ON_IRIS | {"test": (shifted, Y_TEST)})
    assert (
        said(report, "outside").startswith(f"{outside} of 30 held-out rows")
        and "outside" in report.verdict.warnings
    )


def test_a_model_that_answers_only_at_the_centres_still_gets_its_report(tmp_path):
    table = {(x + 0.5, y + 0.5): REJECT if x else 0 for x in range(3) for y in range(3)}
    report = ed.scan(
        lambda points: np.array([table[tuple(point)] for point in points]),
        grid=ed.Grid([(0, 3)] * 2, 3),
        reject_label=REJECT,
        store=tmp_path / "store",
    )
    assert report.rejected_cells == 6 and "was not checked there" in said(report, "off-centre")
    report.to_html(tmp_path / "audit.html")
    assert "KeyError" in (tmp_path / "audit.html").read_text()


def test_a_grid_that_cannot_carry_the_model_gives_no_figure_rank_or_passed_gate(tmp_path):
    def off_the_centres(points):
        at_centre = (abs((points - LOW) / SPAN * 7 % 1 - 0.5) < 1e-6).all(axis=1)
        return np.where(at_centre, REJECT, near_means(0.45)(points))

    def on_real_values(points):
        is_real = (abs(points * 10 - np.round(points * 10)) < 1e-6).all(axis=1)
        return np.where(is_real & (points[:, 0] < 6.4), near_means(0.45)(points), REJECT)

    models = {"sly": off_the_centres, "choosy": on_real_values, "honest": near_means(0.45)}
    compared = ed.compare(models, **ON_IRIS, cells=7)
    centres = LOW + (np.minimum((X - LOW) / SPAN * 7, 6).astype(int) + 0.5) / 7 * SPAN
    for name, model in models.items():
        assert compared[name].agreement == pytest.approx(np.mean(model(X) == model(centres)))
    # The rows that it rejects anyway agree, and must not hide that the grid has none of its answers.
    assert compared["choosy"].agreement > 0.25
    assert compared.ranks == {"honest": 1} and set(compared.why_unranked.values()) == {"grid too coarse"}
    for report in (compared["sly"], compared["choosy"]):
        assert report.excess == 0 and "cannot carry" in said(report, "coarse-grid")
        assert "Rejects every" not in repr(report) and "Excess |" not in repr(report)
        for limits in ({"max_excess": 99}, {"max_accepted": 1}, {"baseline": report}):
            assert "cannot carry" in report.gate(min_recall=0.1, **limits).failures[0]
        assert report.gate(min_recall=0.1, max_corrupted=1)
    assert (
        ed.scan(
            off_the_centres, X, grid=compared["sly"].grid, reject_label=REJECT, classes=[0, 1, 2]
        ).agreement
        < 0.1
    )


def test_the_kind_of_grid_and_the_meaning_of_its_share_are_named():
    equal, cut = (
        ed.scan(near_means(0.08), **ON_IRIS, spacing=each, cells=20) for each in ("equal", "quantile")
    )
    assert "box's volume" in said(equal, "grid") and "is no volume" in said(cut, "grid")
    assert (
        said(equal, "acceptance")
        == f"Accepts 1 in {float(f'{1 / equal.accepted_share:.2g}'):,.0f} points of the box."
    )
    assert "combinations" in said(cut, "acceptance")
