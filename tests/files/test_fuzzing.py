"""Damaged files are read or refused, and never raise anything else. EDCAP_FUZZ=100 tries 100 times as many."""

import os
import random

import pytest

import edcap_dist as ed
from tests.files import fuzzing

# The seeds to try for each case.
CASES = {
    fuzzing.text_table: 80,
    fuzzing.workbook: 25,
    fuzzing.parquet: 80,
    fuzzing.idx: 100,
    fuzzing.npz: 300,
    fuzzing.cifar: 20,
    fuzzing.pictures: 400,
    fuzzing.own_model: 25,
    fuzzing.skops_model: 20,
    fuzzing.onnx_model: 40,
    fuzzing.xgboost_json: 30,
    fuzzing.xgboost_ubjson: 60,
    fuzzing.lightgbm_text: 25,
    fuzzing.recipe: 100,
    fuzzing.job: 100,
    fuzzing.saved_grid: 100,
    fuzzing.saved_report: 200,
    fuzzing.damaged_store: 30,
    fuzzing.resealed_store: 70,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_a_damaged_file_is_read_or_refused(case, tmp_path):
    seeds, refused = CASES[case] * int(os.environ.get("EDCAP_FUZZ", 1)), 0
    for seed in range(seeds):
        (folder := tmp_path / str(seed)).mkdir()
        try:
            case(random.Random(seed), folder)
        except ed.InputError:
            refused += 1
    # Otherwise the damage is too slight to matter, or the sample was never sound.
    assert 0 < refused < seeds
