"""What users see of the package: its signatures and its static types."""

import ast
import doctest
import inspect
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from types import UnionType
from typing import Annotated, Union, get_args, get_origin

import numpy as np
import pytest
from msgspec import structs

import edcap_dist as ed
from edcap_dist.attacks.options import MODEL_OPTIONS, AttackOptions
from edcap_dist.core.options import GateOptions, ScanOptions
from edcap_dist.job.definition import load_job

ROOT = Path(__file__).parents[1]
SCAN = {field.name: field for field in structs.fields(ScanOptions)}
ATTACK = {field.name: field for field in structs.fields(AttackOptions)}
GATE = {field.name: field for field in structs.fields(GateOptions)}


def without(options, left_out):
    return {name: field for name, field in options.items() if name != left_out}


def accepted(annotation):
    """The plain types that an annotation allows. A list, any sequence and an array count as the same."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return accepted(arguments[0])
    if origin in (Union, UnionType):
        return frozenset().union(*map(accepted, arguments)) - {np.ndarray}
    return frozenset([(list, accepted(arguments[0])) if origin in (list, Sequence) else annotation])


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (ed.scan, SCAN),
        (ed.compare, SCAN),
        (ed.diff, SCAN),
        (ed.recall_curve, SCAN),
        (ed.estimate, without(SCAN, "estimate")),
        (ed.sweep, without(SCAN, "step")),
        (ed.attack, ATTACK | {name: SCAN[name] for name in MODEL_OPTIONS}),
        # In Python, a baseline may also be a report.
        (ed.Report.gate, without(GATE, "baseline")),
    ],
)
def test_signatures_have_the_names_types_and_defaults_of_the_options(function, options):
    parameters = inspect.signature(function).parameters
    assert {
        name: (accepted(each.annotation), repr(each.default))
        for name, each in parameters.items()
        if name in options
    } == {name: (accepted(field.type), repr(field.default)) for name, field in options.items()}


def test_all_scans_take_the_other_keywords_of_scan():
    def others(function):
        parameters = inspect.signature(function).parameters.values()
        return {each for each in parameters if each.kind is each.KEYWORD_ONLY and each.name not in SCAN}

    assert others(ed.scan) == others(ed.estimate) == others(ed.compare) == others(ed.recall_curve)
    assert others(ed.scan) == others(ed.diff)
    assert {each.name for each in others(ed.scan) ^ others(ed.sweep)} == {"grid", "store", "steps"}


@pytest.mark.parametrize(
    ("function", "wrong", "right"),
    [
        (ed.scan, "cell", "cells"),
        (ed.estimate, "sample", "samples"),
        (ed.compare, "tests", "test"),
        (ed.sweep, "step", "steps"),
        (ed.recall_curve, "recall", "recalls"),
        (ed.attack, "epsilon", "epsilons"),
        (ed.open_scan, "verfy", "verify"),
        (ed.read_table, "targets", "target"),
        (ed.load_model, "trusted", "trust"),
        (ed.Report.gate, "max_exces", "max_excess"),
        (ed.Grid, "cell", "cells"),
        (ed.Grid.from_data, "cell", "cells"),
        (ed.Cluster, "worker", "workers"),
        (ed.Guard, "recal", "recall"),
        *((kind, "epoch", "epochs") for kind in (ed.EnAE, ed.RMAggNet, ed.Ensemble, ed.CCAT, ed.MLP)),
    ],
)
def test_a_mistyped_keyword_names_the_nearest(function, wrong, right):
    with pytest.raises(ed.InputError, match=f"`{wrong}`. Did you mean '{right}'"):
        function(None, **{wrong: 1})


@pytest.mark.parametrize(
    ("lines", "hint"),
    [
        ("hold_out = 0.1", "Did you mean 'holdout'"),
        ("scan.cell = 3", "Did you mean 'cells'"),
        ("models.m.parameter = {}", "Did you mean 'parameters'"),
        ("attacks.a.surogate = 'm'", "Did you mean 'surrogate'"),
        ("cluster.gpus = 1", "It takes address, pip, start_timeout, workers."),
    ],
)
def test_a_mistyped_key_of_a_job_names_the_nearest(lines, hint, tmp_path):
    (job := tmp_path / "job.toml").write_text(f"data = 'd'\noutput = 'o'\nmodels.m.recipe = 'mlp'\n{lines}")
    with pytest.raises(ed.InputError, match=hint):
        load_job(job)


def test_type_checkers_see_the_names_that_are_exported():
    imports = [
        node for node in ast.walk(ast.parse(inspect.getsource(ed))) if isinstance(node, ast.ImportFrom)
    ]
    static = {
        alias.asname: node.module for node in imports for alias in node.names if alias.asname == alias.name
    }
    assert static == {name: f"edcap_dist.{module}" for name, module in ed._MODULE_OF.items()}


def test_mypy_accepts_the_docs_and_rejects_mistakes(tmp_path):
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        blocks = re.findall(r"^```python\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)
        code = [doctest.script_from_examples(each) if each.startswith(">>>") else each for each in blocks]
        (tmp_path / f"page_{page.stem.replace('-', '_')}.py").write_text("\n".join(code))
    mistakes = {
        "ed.scan(print, cell=4)": "call-arg",
        "ed.sacn": "attr-defined",
        "ed.scan(print, device='gpu')": "arg-type",
        "ed.attack(print, [], steps='ten')": "arg-type",
        "ed.scan(print).gate(max_exces=1)": "call-arg",
    }
    (tmp_path / "mistakes.py").write_text("\n".join(["import edcap_dist as ed", *mistakes]))
    # Other libraries' types are left out, since reading them would take most of a minute.
    (tmp_path / "mypy.ini").write_text(f"[mypy]\nmypy_path = {ROOT}\nignore_missing_imports = True")
    flags = ["--no-site-packages", "--follow-imports=silent", "--cache-dir=/dev/null", "--no-error-summary"]
    said = subprocess.run(
        [sys.executable, "-m", "mypy", *flags, "."], cwd=tmp_path, capture_output=True, text=True
    )
    found = re.findall(r"^(\S+): error: .* \[(\S+)\]$", said.stdout, re.MULTILINE)
    expected = [(f"mistakes.py:{line}", code) for line, code in enumerate(mistakes.values(), 2)]
    assert found == expected, said.stdout + said.stderr
