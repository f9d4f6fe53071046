"""From `edcap-dist train` on Ray Train to the stored labels of a scan, against the papers' rules."""

import os

import numpy as np
import pytest
import xarray

import edcap_dist as ed
from edcap_dist.cli.main import main
from tests.classifiers import literal_rules as literal

# The literal rules take minutes on all 12^7 cells, so by default they run on every 211th.
STRIDE = 1 if os.environ.get("EDCAP_EVERY_CELL") else 211


def literal_labels(model, unit):
    match model:
        case ed.EnAE():
            return literal.enae(model, unit)
        case ed.RMAggNet():
            return literal.rmaggnet(literal.outputs(model, unit), model.codewords_, 0.5, 7)
        case ed.Ensemble():
            return literal.ensemble(literal.outputs(model, unit), 0.7)
    return literal.ccat(literal.outputs(model, unit), 0.7)


def assert_scan_is_literal(model, seeds, store):
    report = ed.scan(model, *seeds, cells=12, store=store, details=False)
    assert "compiled" in report.engine
    labels = xarray.open_zarr(store, consolidated=False).labels.values.ravel()
    assert np.bincount(labels, minlength=4).tolist() == [
        *report.per_class["region_cells"],
        report.rejected_cells,
    ]
    assert report.rejected_cells > 0
    for start in range(0, 12**7, 4096 * STRIDE):
        cells = np.arange(start, min(start + 4096 * STRIDE, 12**7), STRIDE)
        unit = (np.array(np.unravel_index(cells, (12,) * 7)).T + 0.5) / 12
        np.testing.assert_array_equal(labels[cells], literal_labels(model, unit) % 4)


def test_members_from_two_workers_scan_seeds(shared, seeds, tmp_path):
    recipe, saved = tmp_path / "recipe.toml", tmp_path / "model.safetensors"
    recipe.write_text('kind = "rmaggnet"\nm = 5')
    table = shared / "tables" / "seeds_dataset.txt"
    assert (
        main(["train", str(table), str(recipe), "-o", str(saved), "--address", "local", "--workers", "2"])
        == 0
    )
    model = ed.load_model(saved)
    assert len(model.members_) == 32
    assert_scan_is_literal(model, seeds, tmp_path / "scan.zarr")


@pytest.mark.parametrize(
    "model",
    [
        ed.Ensemble(n_members=32, epochs=100),
        ed.EnAE(synthesis=False, epochs=1000),
        ed.CCAT(epochs=100, attack_steps=3),
    ],
    ids=lambda model: model.kind,
)
def test_the_others_scan_seeds(model, seeds, tmp_path):
    assert_scan_is_literal(model.fit(*seeds), seeds, tmp_path / "scan.zarr")
