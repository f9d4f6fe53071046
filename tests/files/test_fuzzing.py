"""Damaged files are read or refused, and never raise anything else. EDCAP_FUZZ=100 tries 100 times as many."""

import os
import random

import pytest

import edcap_dist as ed
from tests.files import fuzzing

# The seeds to try for each case.
CASES = {
    fuzzing.text_table: 40,
    fuzzing.arff: 40,
    fuzzing.libsvm: 40,
    fuzzing.compressed_table: 40,
    fuzzing.workbook: 15,
    fuzzing.parquet: 40,
    fuzzing.idx: 50,
    fuzzing.npz: 100,
    fuzzing.cifar: 20,
    fuzzing.pictures: 100,
    fuzzing.own_model: 15,
    fuzzing.skops_model: 10,
    fuzzing.onnx_model: 15,
    fuzzing.xgboost_json: 15,
    fuzzing.xgboost_ubjson: 30,
    fuzzing.lightgbm_text: 12,
    fuzzing.recipe: 50,
    fuzzing.job: 50,
    fuzzing.saved_grid: 50,
    fuzzing.saved_report: 120,
    fuzzing.damaged_store: 15,
    fuzzing.resealed_store: 40,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_a_damaged_file_is_read_or_refused(case, tmp_path):
    seeds, outcomes = CASES[case] * int(os.environ.get("EDCAP_FUZZ", 1)), set()
    for seed in range(seeds + 200):
        (folder := tmp_path / str(seed)).mkdir()
        try:
            case(random.Random(seed), folder)
            outcomes.add("read")
        except ed.InputError:
            outcomes.add("refused")
        if seed >= seeds and len(outcomes) == 2:
            return
    pytest.fail(
        f"Every file was {outcomes.pop()}, so the damage is too slight or the sample was never sound."
    )
