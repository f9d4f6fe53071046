"""Shards that turn out wrong leave a running scan's counts and its ledger."""

import numpy as np
import pytest
from sklearn.datasets import load_iris
from sklearn.naive_bayes import GaussianNB

import edcap_dist as ed
from edcap_dist.core.shards import FinishedShard
from edcap_dist.store.scans import ScanStore


@pytest.mark.parametrize("recorded_again", [False, True])
def test_a_retracted_shard_leaves_the_ledger_and_can_be_recorded_again(tmp_path, monkeypatch, recorded_again):
    X, y = load_iris(return_X_y=True)
    model, record = GaussianNB().fit(X, y), ScanStore.record
    expected = ed.scan(model, X, y, cells=6, progress=False).per_class["region_cells"].tolist()

    def record_wrongly_first(store, shard):
        wrong = FinishedShard(shard.box, (0, 0, 0, shard.box.cells), shard.engine, shard.first)
        record(store, wrong)
        store.retract([wrong])
        store.add_note("A shard was scanned again.")
        assert wrong not in store.shards and not store.done.touches(wrong.first, wrong.box.cells)
        if recorded_again:
            record(store, shard)
        raise KeyboardInterrupt

    monkeypatch.setattr(ScanStore, "record", record_wrongly_first)
    with pytest.raises(KeyboardInterrupt):
        ed.scan(model, X, y, cells=6, store=tmp_path / "s.zarr", progress=False)
    stored = ed.open_scan(tmp_path / "s.zarr")
    assert "A shard was scanned again." in stored.notes
    assert stored.finished == recorded_again
    if recorded_again:
        assert np.array_equal(stored.per_class["region_cells"], expected)
