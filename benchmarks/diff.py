"""Times exact diffs beside the two scans and beside two peer predictions, and finds a change that is planted.

python -m benchmarks.diff                                   # needs the bench extra and gcc
python -m benchmarks.diff --models xgboost --data pendigits --no-peers

The old model is fitted on four fifths of the rows, and the new one on all. The peers only count each model's labels,
so they are spared the joining of the two.
"""

import json
import sys
import warnings
from pathlib import Path

import numpy as np
import xgboost
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import edcap_dist as ed
from benchmarks import side_by_side
from benchmarks.scan import show, timed, verdict

BOOSTERS = ("xgboost", "lightgbm", "histogram")
OTHERS = {
    "mlp": lambda _: make_pipeline(StandardScaler(), MLPClassifier((16, 16), max_iter=300, random_state=0)),
    "enae": lambda _: ed.EnAE(member="gaussian"),
}
PEER_TARGET = 50


def planted(model, box):
    """A copy of a two-class booster with one more tree, which gives class 1 to the box: (low, high) by feature."""
    document = json.loads(model.get_booster().save_raw("json"))
    forest = document["learner"]["gradient_booster"]["model"]
    sides = [(feature, end, side) for feature, ends in box.items() for side, end in enumerate(ends)]
    count, tree = 2 * len(sides) + 1, dict(forest["trees"][0], id=len(forest["trees"]))
    tree |= {name: [0] * count for name in ("split_indices", "split_type", "default_left")}
    tree |= {
        name: [0.0] * count for name in ("split_conditions", "base_weights", "loss_changes", "sum_hessian")
    }
    tree |= {"left_children": [-1] * count, "right_children": [-1] * count, "parents": [2**31 - 1] * count}
    node = 0
    for step, (feature, end, is_high) in enumerate(sides):
        left, right = 2 * step + 1, 2 * step + 2
        tree["split_indices"][node], tree["split_conditions"][node] = feature, float(end)
        tree["left_children"][node], tree["right_children"][node] = left, right
        tree["parents"][left] = tree["parents"][right] = node
        node = left if is_high else right
    tree["split_conditions"][node], tree["tree_param"] = 100.0, tree["tree_param"] | {"num_nodes": str(count)}
    forest["trees"].append(tree)
    forest["tree_info"].append(0)
    forest["iteration_indptr"].append(len(forest["trees"]))
    forest["gbtree_model_param"]["num_trees"] = str(len(forest["trees"]))
    changed = xgboost.XGBClassifier(n_jobs=1)
    changed.load_model(bytearray(json.dumps(document).encode()))
    return changed


def compare(name, old, new, X, y, arguments):
    """Prints the figures, and returns whether the targets are met."""
    grid = ed.Grid.from_data(X, arguments.cells)
    options = {"grid": grid, "device": arguments.device, "threads": arguments.threads}
    print(f"{name}, {grid.describe()}, {arguments.device}, {arguments.threads} threads")
    calls = {
        "diff": lambda: ed.diff(old, new, X, y, **options),
        "two scans": lambda: [ed.scan(model, X, y, **options) for model in (old, new)],
    }
    first = {what: timed(call, 1) for what, call in calls.items()}
    # They take turns, so that a busy moment does not fall on one alone.
    seconds = np.min(
        [[timed(call, 1)[0] for call in calls.values()] for _ in range(arguments.repeats)], axis=0
    )
    for what, best in zip(calls, seconds, strict=True):
        show(what, grid.cells, best, remark=f"first call {first[what][0]:.3f} s")
    change, scans = first["diff"][1], first["two scans"][1]
    for axis, scan in zip((1, 0), scans, strict=True):
        if change.table.sum(axis=axis).tolist() != [*scan.per_class.region_cells, scan.rejected_cells]:
            sys.exit(f"The table does not add up to the scans:\n{change.table}")
    more = timed(lambda: change.rules, 1)[0]
    print(f"  {change.changed_share:.1%} changed, {change.engine}; rules and examples take {more:.2f} s more")
    met = [verdict(seconds[1] / seconds[0], 1, "the two scans")]
    if name in BOOSTERS and arguments.peers:
        from benchmarks.trees import rivals

        labels = len(old.classes_) + 1
        runs = (
            [side_by_side.run_peer(each, grid, labels, arguments)[0] for each in rivals(model, X, arguments)]
            for model in (old, new)
        )
        met.append(verdict(sum(map(min, runs)) / seconds[0], PEER_TARGET))
    return all(met)


def finds_a_planted_box(cells, arguments):
    """In a booster of ten features, a box that is a sixth of each side."""
    random = np.random.default_rng(0)
    X = random.random((2000, 10))
    old = xgboost.XGBClassifier(n_estimators=50, max_depth=3).fit(X, X @ random.random(10) > 3)
    box = {feature: (1 / 6, 1 / 3) if feature % 2 else (1 / 3, 1 / 2) for feature in range(10)}
    grid, new = ed.Grid([(0, 1)] * 10, cells), planted(old, box)
    seconds, change = timed(
        lambda: ed.diff(old, new, X, grid=grid, device=arguments.device, threads=arguments.threads), 1
    )
    more, rule = timed(lambda: change.rules.iloc[0], 1)
    print(
        f"planted box, {grid.describe()}, {change.engine}: {change.changed_cells:,} cells in {seconds:.1f} s"
    )
    print(f"  after {more:.1f} s more: {rule['where']}")
    found = [(each["low"], each["high"]) for each in rule.conditions.values()]
    return len(found) == 10 and np.allclose(found, list(box.values()), rtol=0, atol=0.5 / cells)


def main():
    from benchmarks.trees import MODELS

    kinds, parser = MODELS | OTHERS, side_by_side.command_line(__doc__)
    parser.add_argument("--models", nargs="*", choices=kinds, default=[*BOOSTERS, "forest", *OTHERS])
    parser.add_argument("--data", choices=side_by_side.DATA_SETS, default="seeds")
    parser.add_argument("--cells", type=int, default=12)
    parser.add_argument(
        "--planted-cells", type=int, default=12, help="a multiple of 6; 0 leaves that test out"
    )
    parser.add_argument("--no-peers", dest="peers", action="store_false")
    parser.add_argument("--cache", type=Path, default=Path.home() / ".cache" / "edcap-dist-benchmarks")
    arguments, met = parser.parse_args(), []
    warnings.simplefilter("ignore")
    X, y = side_by_side.load(arguments.data)
    earlier = np.arange(len(X)) % 5 > 0
    for name in arguments.models:
        old, new = kinds[name](100).fit(X[earlier], y[earlier]), kinds[name](100).fit(X, y)
        met.append(compare(name, old, new, X, y, arguments))
    if arguments.planted_cells:
        met.append(finds_a_planted_box(arguments.planted_cells, arguments))
    sys.exit(0 if all(met) else "A target was missed.")


if __name__ == "__main__":
    main()
