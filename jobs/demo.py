"""The demo: an exact scan of seven features on local Ray actors, and the audit of a wide table."""

import sys
from contextlib import redirect_stdout
from pathlib import Path

from sklearn.datasets import load_breast_cancer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import train_test_split

import edcap_dist as ed
from edcap_dist.cli.main import main as command

JOBS = Path(__file__).resolve().parent


def wine(folder):
    """Runs `edcap-dist run jobs/wine.toml`, which trains four classifiers, scans them and attacks them."""
    with open(folder.with_suffix(".txt"), "w", encoding="utf-8") as tables, redirect_stdout(tables):
        if code := command(["run", str(JOBS / "wine.toml"), "-o", str(folder)]):
            sys.exit(code)
    models = ed.open_scan(folder / "scan.zarr")
    return [
        f"Wine, 7 features: {len(models)} models labelled all {models['mlp'].cells:,} cells on Ray actors.",
        f"  {' '.join(models.conclusion[:2])}",
    ]


def breast_cancer(folder):
    """Audits a booster, guards it, explains a rejection, and compares the booster with a retrained one."""
    data = load_breast_cancer(as_frame=True)
    labels = data.target_names[data.target]
    X, X_test, y, y_test = train_test_split(data.data, labels, stratify=data.target, random_state=0)
    model = HistGradientBoostingClassifier().fit(X, y)
    guard = ed.Guard(model).fit(X, y)
    audit = ed.compare({"booster": model, "guarded": guard}, X, y, test=(X_test, y_test), progress=True)

    mistyped = X_test[:1].copy()
    mistyped["mean radius"] *= 10

    retrained = HistGradientBoostingClassifier().fit(data.data, labels)
    change = ed.diff(model, retrained, X, y, progress=True)

    folder.mkdir(exist_ok=True)
    audit.to_html(folder / "report.html")
    change.to_html(folder / "change.html")
    accuracy = model.score(X_test, y_test)
    accepts, corrupted, cost, _ = (finding.text for finding in audit["guarded"].verdict.summary)
    return [
        f"Breast cancer, {X.shape[1]} features: a booster is right on {accuracy:.0%} of new rows.",
        f"  Alone: {audit['booster'].verdict[0].text}",
        f"  Guarded: {accepts} {cost}",
        f"  {corrupted}",
        f"  With a slipped decimal point, the booster says {model.predict(mistyped)[0]}."
        f" The guard says: {guard.explain(mistyped).reason.iloc[0]}.",
        f"  Retrained with the held-out rows: {change.to_dict()['summary'][0]}",
    ]


def main(output):
    output.mkdir(exist_ok=True)
    found = [*wine(output / "wine"), *breast_cancer(output / "cancer")]
    print("", *found, f"The pages are in {output}. Open them in a browser:", sep="\n")
    print("  wine/report.html, cancer/report.html and cancer/change.html")


if __name__ == "__main__":
    main(JOBS.parent / "out")
