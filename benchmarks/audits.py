"""Times the default audit of each real table, page included, and checks that the grid carries the model.

python -m benchmarks.audits [TABLE ...]
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import joblib
from sklearn.linear_model import LogisticRegression

import edcap_dist as ed
from benchmarks.real_tables import LABELS, booster, file_of, load, one_hot

LEAST_AGREEMENT = 0.95


def by_python(model, X, y, folder):
    began = time.perf_counter()
    report = ed.scan(model, X, y)
    report.to_html(folder / "page.html")
    return time.perf_counter() - began, report.agreement


def by_command(model_file, name, folder):
    began = time.perf_counter()
    printed = _command("scan", name, model_file, "--json", "--html", folder / "page.html")
    return time.perf_counter() - began, json.loads(printed)["agreement"]


def _command(command, name, *words):
    # Adult has no header, and its label is the last column.
    target = [] if name == "adult" else ["--target", LABELS[name]]
    words = [sys.executable, "-m", "edcap_dist", command, file_of(name), *words, "--trust", *target]
    done = subprocess.run(words, capture_output=True, text=True, check=False)
    return done.stdout if done.returncode == 0 else sys.exit(f"{words} failed: {done.stderr}")


def audits(name, folder):
    """The seconds and the agreement of each audit: of each model, plain and guarded, from Python and by command."""
    X, y = load(name)
    plain, guarded = folder / "model.joblib", folder / "guard.safetensors"
    for model in (booster().fit(X, y), one_hot(LogisticRegression(max_iter=1000)).fit(X, y)):
        joblib.dump(model, plain)
        _command("guard", name, plain, "-o", guarded, "--overwrite")
        for each, file in ((model, plain), (ed.Guard(model).fit(X, y), guarded)):
            yield by_python(each, X, y, folder), by_command(file, name, folder)


def main(names):
    print("Seconds from Python / by command\n")
    print(
        "| table | booster | guarded | one-hot pipeline | guarded | lowest agreement |\n" + "|---" * 6 + "|"
    )
    met = True
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            found = list(audits(name, Path(folder)))
        lowest = min(agreement for pair in found for _, agreement in pair)
        times = (f"{python:.1f} / {command:.1f}" for (python, _), (command, _) in found)
        print(f"| {name} |", " | ".join(times), f"| {lowest:.1%} |", flush=True)
        met &= lowest >= LEAST_AGREEMENT
    return 0 if met else f"MISSED: an agreement of {LEAST_AGREEMENT:.0%}"


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or LABELS))
