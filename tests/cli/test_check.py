"""The `check` command on files as users have them, and the `guard` command's ONNX file."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import joblib
import numpy as np
import onnxruntime
import pandas as pd
import pytest
from sklearn.datasets import load_iris
from sklearn.dummy import DummyClassifier
from sklearn.tree import DecisionTreeClassifier

import edcap_dist as ed
from edcap_dist.cli.main import main


def people(count, seed):
    random = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "age": random.integers(18, 80, count),
            "job": random.choice(["clerk", "cook", "None"], count),
            "weight": np.where(random.random(count) < 0.1, np.nan, random.uniform(1, 9, count).round(2)),
            "member": random.random(count) < 0.5,
        }
    )


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("guard") / "guard.safetensors"
    guard = ed.Guard(DummyClassifier(), recall=0.9999).fit(people(600, 0), np.arange(600) % 2)
    ed.save_model(guard, path)
    return path


@pytest.fixture
def check(saved, tmp_path, monkeypatch, capsys):
    """Runs the command on a file or a text, and gives the rejected rows by their line."""
    monkeypatch.chdir(tmp_path)

    def check(table, *flags, code=0, guard=saved):
        if "\n" in table:
            Path("new.csv").write_text(table)
            table = "new.csv"
        found = main(["check", table, str(guard), "-o", "out.csv", *flags])
        check.out, check.err = capsys.readouterr()
        assert found == code, check.err
        if code < 2:
            with open("out.csv", encoding="utf-8-sig", newline="") as file:
                return {int(next(iter(row.values()))): row for row in csv.DictReader(file)}
        return None

    return check


GOOD = "7,3.25,30,cook,true,fine\n" * 20
BAD = """id,weight,age,job,member,note
1,2.5,forty,cook,true,

2,2.5,-1,clerk,false,"two
lines"
3,,44,None,true,
4,2.5,44,=cmd(),true,@home
5,inf,44,cook,true,
6,2.5,,cook,true,
7,2.5,44,cook,maybe,
8,2,5,44,cook,true,fine
9,2.5,"1,400",cook,true,
10,2.5,4_4,cook,true,
11,2.5,44,COOK,TRUE,
"""


def test_each_bad_value_rejects_its_own_line_and_text_stays_text(check):
    rejected = check(BAD + GOOD)
    blamed = {line: row["rejected.column"] for line, row in rejected.items()}
    assert blamed == {
        2: "age",
        4: "age",
        7: "job",
        8: "weight",
        9: "age",
        10: "member",
        11: "",
        12: "age",
        13: "age",
    }
    assert rejected[2]["rejected.reason"] == "age is forty, which is not a finite number"
    assert "has 7 values where the other rows have 6" in rejected[11]["rejected.reason"]
    assert (rejected[4]["age"], rejected[4]["note"], rejected[4]["id"]) == ("-1", "two\nlines", "2")
    assert (rejected[7]["job"], rejected[7]["note"]) == ("'=cmd()", "'@home")
    assert check.out.startswith("Rejected 9 of 31 rows (29.0%).")
    assert "5 for age, such as line 2: age is forty" in check.out


def test_a_column_that_is_all_text_and_a_stray_decimal_comma(check):
    assert list(check("age,job,weight,member\nx,cook,2,true\ny,cook,3,true\n")) == [2, 3]
    rows = 'age,job,weight,member\n30,cook,"3,5",true\n' + "30,cook,2.125,true\n30,cook,2.25,true\n" * 5
    assert list(check(rows)) == [2]
    assert not check("age;job;weight;member\n" + "30;cook;2,125;true\n30;cook;2,25;true\n" * 5)


@pytest.mark.parametrize(("name", "first"), [("new.csv", 2), ("new.xlsx", 2), ("new.parquet", 1)])
def test_the_rows_are_those_that_the_guard_rejects(check, saved, name, first):
    new = people(200, 1).assign(job=lambda rows: rows.job.astype("category"))
    new.loc[::9, "age"] *= 100
    writer = {"csv": "to_csv", "xlsx": "to_excel", "parquet": "to_parquet"}[name[4:]]
    getattr(new.iloc[:, ::-1].assign(label=1), writer)(name, index=False)
    expected = ed.load_model(saved).at(0.9).explain(new).query("~accepted")
    rejected = check(name, "--recall", "0.9")
    assert len(expected) > 30 and list(rejected) == (expected.index + first).tolist()
    assert [row["rejected.reason"] for row in rejected.values()] == expected.reason.tolist()


def test_the_gate_and_json(check):
    check(BAD + GOOD, "--max-rejected", "0.3")
    check(BAD + GOOD, "--max-rejected", "0.1", "--json", code=1)
    found = json.loads(check.out)
    assert (found["rows"], found["rejected"], found["columns"]["age"]) == (31, 9, 5) and "Failed" in check.err


def test_wrong_files_are_named(check):
    check("age,job\n30,cook\n", code=2)
    assert "lacks the guard's 'weight' and 'member'" in check.err
    joblib.dump(DummyClassifier().fit([[0]], [0]), "plain.joblib")
    check(BAD, "--trust", guard="plain.joblib", code=2)
    assert "not a fitted guard" in check.err
    check(BAD)
    check("out.csv", code=2)
    assert "is the table to check" in check.err
    Path("out.csv").write_text("mine")
    check(BAD, code=2)
    assert Path("out.csv").read_text() == "mine"


def test_a_guard_without_names_from_the_command_with_its_onnx_file(check, capsys):
    X, y = load_iris(return_X_y=True)
    np.savetxt("iris.csv", np.column_stack([X, y]), "%g", ",")
    joblib.dump(DecisionTreeClassifier().fit(X, y), "tree.joblib")
    line = "guard iris.csv tree.joblib --trust -o iris.safetensors --onnx iris.onnx"
    assert main(line.split()) == 0 and "holds the gates and the model" in capsys.readouterr().err
    guard = ed.load_model("iris.safetensors")
    [labels] = onnxruntime.InferenceSession("iris.onnx").run(["label"], {"X": X * 1.1})
    np.testing.assert_array_equal(labels, guard.predict(X * 1.1))
    assert (
        list(check("iris.csv", guard="iris.safetensors")) == (np.flatnonzero(~guard.accepts(X)) + 1).tolist()
    )


def test_it_imports_neither_torch_nor_ray(saved, tmp_path):
    (tmp_path / "new.csv").write_text(BAD)
    program = (
        "import sys; from edcap_dist.cli.main import main\n"
        "assert main(sys.argv[1:]) == 0 and not {'torch', 'ray', 'zarr', 'matplotlib'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, "check", tmp_path / "new.csv", saved], check=True)
