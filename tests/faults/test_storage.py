"""Faults of the storage. After each, the counts and labels must be those of an undisturbed run."""

import collections
import itertools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import zarr

import edcap_dist as ed
from edcap_dist.core.box import Box
from edcap_dist.store import labels as verification
from edcap_dist.store import manifest
from edcap_dist.store.folder import ScanFolder
from edcap_dist.store.ledger import LedgerWriter
from edcap_dist.store.locations import bucket as bucket_module
from edcap_dist.store.locations import lease, store_path
from edcap_dist.store.opening import read_store
from tests import s3
from tests.stores import (
    CELLS,
    EXPECTED,
    GRID,
    Stripes,
    assert_complete,
    scan,
    stop_half_way,
    stored_labels,
    stripes,
)

FIRST_CHUNK = Box((0, 0, 0), (2, 40, 50))
ROWS = np.random.default_rng(0).random((30, 3))


def folder_of(store):
    return ScanFolder(store_path(store), manifest.read_attributes(store_path(store)))


def verified(store):
    return next(iter(read_store(store_path(store), verify=True)[0].values()))


def flip_a_bit(file, place=None):
    content = bytearray(file.read())
    content[len(content) // 2 if place is None else place] ^= 1
    file.write(bytes(content))


CHUNK_FAULTS = {
    "flipped bit": flip_a_bit,
    "truncated": lambda file: file.write(file.read()[:-9]),
    "emptied": lambda file: file.write(b""),
    "zeroed": lambda file: file.write(bytes(4)),
    "missing": lambda file: file.delete(),
}


def test_verifying_finds_every_kind_of_damage_and_the_next_run_scans_just_that(store):
    scan(store)
    assert verified(store).damaged == ()
    chunks = store_path(store) / "labels"
    for row, fault in zip(range(0, 10, 2), CHUNK_FAULTS.values(), strict=True):
        fault(chunks / f"c.{row}.0.0")
    (chunks / "c.12.0.0").write((chunks / "c.13.0.0").read())  # Only its counts give this one away.
    found = verified(store)
    assert [box.start[0] for box in found.damaged] == [0, 4, 8, 12, 16, 24]
    assert "damaged or missing labels: 6" in found.inputs.notes[-1] and not found.done.finished
    assert ed.open_scan(store).scanned_cells == 60_000 - 6 * 4000
    assert not (store_path(store) / "records/results.parquet").exists()
    pages = store_path(store) / "records/ledger"
    earlier = set(pages.names())
    assert_complete(scan(store), store)
    assert [(pages / name).read().count(b"\n") for name in set(pages.names()) - earlier] == [6]
    assert verified(store).damaged == ()


@pytest.mark.parametrize("fault", CHUNK_FAULTS)
@pytest.mark.parametrize("earlier_run", [scan, stop_half_way])
def test_a_resume_scans_a_damaged_shard_again(fault, earlier_run, tmp_path):
    earlier_run(tmp_path)
    CHUNK_FAULTS[fault](store_path(tmp_path / "labels/c.3.0.0"))
    assert_complete(scan(tmp_path, shard_cells=20_000), tmp_path)


def test_damage_that_a_resume_does_not_look_at_changes_no_count(tmp_path, monkeypatch):
    monkeypatch.setattr(verification, "_MOST_LISTED_CHUNKS", 1)
    monkeypatch.setattr(verification, "_MOST_SAMPLED_CHUNKS", 2)
    scan(tmp_path)
    flip_a_bit(store_path(tmp_path / "labels/c.3.0.0"))
    assert scan(tmp_path).per_class.region_cells.tolist() == np.bincount(EXPECTED).tolist()
    with pytest.raises(ValueError, match="checksum"):
        stored_labels(tmp_path)
    (tmp_path / "labels/c.0.0.0").unlink()  # This one is in the sample, and has all the others checked.
    assert_complete(scan(tmp_path), tmp_path)


@pytest.mark.parametrize("label", [0, 77, 255])
def test_a_chunk_that_another_program_overwrote_is_scanned_again(label, tmp_path):
    scan(tmp_path)
    zarr.open_array(tmp_path / "labels", mode="r+")[:2] = label
    assert_complete(scan(tmp_path), tmp_path)


def test_damage_found_while_a_scan_runs_is_reported_and_left_for_later(tmp_path):
    scan(tmp_path)
    (tmp_path / "labels/c.3.0.0").unlink()
    with lease.held(store_path(tmp_path)):
        found = ed.open_scan(tmp_path, verify=True)
    assert found.damaged_shards == 1 and "verify again later" in " ".join(repr(found).split())
    assert ed.open_scan(tmp_path, verify=True).damaged_shards == 1


def test_two_writers_of_one_chunk_leave_it_whole(tmp_path):
    stop_half_way(tmp_path)
    labels = folder_of(tmp_path).labels.with_fresh_token()

    def write_and_read(label):
        labels.fill(FIRST_CHUNK, label)
        return np.ptp(labels.read(FIRST_CHUNK))

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, [0, 1, 2] * 30)) == {0}
    assert_complete(scan(tmp_path), tmp_path)


def test_no_flipped_bit_in_a_chunk_goes_unnoticed(tmp_path):
    scan(tmp_path)
    labels, file = folder_of(tmp_path).labels, tmp_path / "labels/c.0.0.0"
    content = file.read_bytes()
    for place in range(len(content)):
        file.write_bytes(content[:place] + bytes([content[place] ^ 1 << place % 8]) + content[place + 1 :])
        assert labels.read(FIRST_CHUNK) is None


def test_a_damaged_chunk_at_the_edge_is_replaced(tmp_path):
    scan(tmp_path, shard_cells=8000)
    flip_a_bit(store_path(tmp_path / "labels/c.7.0.0"))
    assert [box.shape for box in verified(tmp_path).damaged] == [(2, 40, 50)]
    assert_complete(scan(tmp_path), tmp_path)


LEDGER_FAULTS = {
    "torn": lambda page: page.write(page.read()[:-25]),
    "changed digit": lambda page: page.write(page.read().replace(b'"counts":[', b'"counts":[1', 1)),
    "flipped bit": flip_a_bit,
    "missing": lambda page: page.delete(),
}


@pytest.mark.parametrize(
    ("store", "fault"), [*(("disk", fault) for fault in LEDGER_FAULTS), ("s3", "torn")], indirect=["store"]
)
def test_a_damaged_ledger_costs_only_the_shards_on_its_damaged_lines(store, fault):
    scan(store)
    pages = store_path(store) / "records/ledger"
    LEDGER_FAULTS[fault](pages / pages.names()[0])
    report = ed.open_scan(store)
    assert not report.finished and report.shards == (0 if fault == "missing" else 14)
    assert_complete(scan(store), store)


@pytest.mark.parametrize("name", ["records/context.json", "records/training_cells.parquet"])
def test_damaged_records_are_never_reported_and_are_mended_by_the_next_run(name, tmp_path):
    rows = {"X": ROWS, "y": stripes(ROWS), "test": (ROWS, stripes(ROWS))}
    whole, file = scan(tmp_path, **rows), store_path(tmp_path / name)
    flip_a_bit(file, file.read().index(b"[") + 1 if name.endswith("json") else None)
    flip_a_bit(store_path(tmp_path / "labels/zarr.json"), 0)
    with pytest.raises(ed.InputError, match=r"damaged. Run the scan again"):
        ed.open_scan(tmp_path)
    assert_complete(scan(tmp_path, **rows), tmp_path)
    assert ed.open_scan(tmp_path).per_class.equals(whole.per_class)


def test_a_changed_digit_in_the_grid_is_noticed(tmp_path):
    scan(tmp_path)
    file = store_path(tmp_path / "zarr.json")
    flip_a_bit(file, file.read().index(b'"high": 1') + 8)
    with pytest.raises(ed.InputError, match=r"zarr\.json is damaged"):
        ed.open_scan(tmp_path)


def test_what_a_killed_write_leaves_is_removed(tmp_path):
    stop_half_way(tmp_path)
    (tmp_path / "labels/.edcap-abc.partial").write_bytes(b"half")
    assert_complete(scan(tmp_path), tmp_path)
    assert not [*tmp_path.rglob(".edcap-*"), *tmp_path.rglob("token*")]


FULL_DISK = """
import pathlib, subprocess, sys
import edcap_dist as ed
from tests.stores import assert_complete, scan

disk = pathlib.Path(sys.argv[1])
subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4k", "tmpfs", disk], check=True)
scanned = []
for kilobytes in range(8, 400, 8):
    try:
        report = scan(disk / "s", shard_cells=2000)
        break
    except ed.RunError as error:
        assert "No space left" in str(error), error
    if (disk / "s/zarr.json").exists():
        scanned.append(ed.open_scan(disk / "s").scanned_cells)
    subprocess.run(["mount", "-o", f"remount,size={kilobytes}k", disk], check=True)
assert_complete(report, disk / "s")
assert len(set(scanned)) > 3 and scanned == sorted(scanned), scanned
"""


def run_with_own_mounts(script, folder):
    namespace = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run([*namespace, "mount", "-t", "tmpfs", "tmpfs", folder], capture_output=True).returncode:
        pytest.skip("this needs a mount namespace, which is not allowed here")
    subprocess.run([*namespace, sys.executable, "-c", script, folder], check=True)


def test_a_disk_that_fills_at_any_point_loses_nothing(tmp_path):
    run_with_own_mounts(FULL_DISK, tmp_path)


READ_ONLY_DISK = """
import subprocess, sys, pytest
import edcap_dist as ed
from tests.stores import assert_complete, scan

disk = sys.argv[1]
subprocess.run(["mount", "--bind", "-o", "ro", disk, disk], check=True)
assert_complete(scan(f"{disk}/whole"), f"{disk}/whole")
with pytest.raises(ed.RunError, match="Read-only file system"):
    scan(f"{disk}/half")
"""


def test_a_read_only_disk_serves_a_finished_scan_and_no_other(tmp_path):
    scan(tmp_path / "whole")
    stop_half_way(tmp_path / "half")
    run_with_own_mounts(READ_ONLY_DISK, tmp_path)


def error(status, code):
    return status, f"<Error><Code>{code}</Code></Error>".encode()


def test_throttled_and_lost_requests_are_made_again(bucket, s3_server, monkeypatch):
    verdicts = [error(503, "SlowDown"), None, None, "drop", None, error(429, "TooManyRequests"), None]
    turns, seen = itertools.cycle([*verdicts, error(500, "InternalError"), None]), collections.Counter()

    def meddle(method, *_):
        verdict = next(turns)
        seen[method, verdict] += 1
        return verdict

    with s3.proxy(s3_server, meddle) as url, monkeypatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", url)
        stop_half_way(bucket)
        report = scan(bucket)
    assert all(seen[method, verdict] for method in ("PUT", "GET") for verdict in verdicts)
    assert_complete(report, bucket)


def test_an_outage_stops_the_scan_and_is_not_taken_for_damage(bucket, s3_server, monkeypatch):
    monkeypatch.setattr(bucket_module, "_PATIENT_SECONDS", 0.7)
    stop_half_way(bucket)
    scanned = ed.open_scan(bucket).scanned_cells
    failing = {"GET"}

    def meddle(method, path, _):
        return error(503, "SlowDown") if method in failing and "/labels/c." in path else None

    with s3.proxy(s3_server, meddle) as url, monkeypatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", url)
        with pytest.raises(ed.RunError, match=r"Could not read .* 503 SlowDown"):
            verified(bucket)
        failing = {"PUT"}
        with pytest.raises(ed.RunError, match=r"Could not write .* 503 SlowDown"):
            scan(bucket)
    assert ed.open_scan(bucket).scanned_cells == scanned
    assert_complete(scan(bucket), bucket)


def test_credentials_that_only_read_serve_a_finished_scan_and_no_other(bucket, s3_server, monkeypatch):
    scan(f"{bucket}/whole")

    def refuse_changes(method, *_):
        return None if method in ("GET", "HEAD") else error(403, "AccessDenied")

    with s3.proxy(s3_server, refuse_changes) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        assert_complete(scan(f"{bucket}/whole"), f"{bucket}/whole")
        with pytest.raises(ed.InputError, match="403 AccessDenied"):
            scan(f"{bucket}/new")


def test_a_late_write_from_a_worker_given_up_on_changes_nothing(store):
    stop_half_way(store)
    given_up, of_an_earlier_run = (folder_of(store).labels.with_fresh_token() for _ in range(2))
    given_up.prove_shared()
    of_an_earlier_run.prove_shared()
    given_up.revoke()
    finished = [shard.box for shard in folder_of(store).ledger.read()]
    chunks = Box.whole(CELLS).tiles(FIRST_CHUNK.shape)
    scanned, unscanned = finished[0], next(chunk for chunk in chunks if given_up.read(chunk) is None)
    given_up.write(scanned, EXPECTED.reshape(CELLS)[scanned.slices].astype(np.uint8))
    # Another device may round a black box differently, so a late write need not have the same labels.
    with pytest.raises(ed.RunError, match="relieved"):
        given_up.fill(scanned, 0)
    given_up.fill(unscanned, 0)
    report = scan(store)
    with pytest.raises(ed.RunError, match="relieved"):
        of_an_earlier_run.fill(FIRST_CHUNK, 0)
    assert_complete(report, store)


def test_late_lines_in_the_ledger_count_nothing_twice(tmp_path):
    scan(tmp_path / "s")
    scan(tmp_path / "other", lambda points: stripes(points) * 0, classes=[0, 1, 2], shard_cells=60_000)
    (page,) = (tmp_path / "other/records/ledger").iterdir()
    page.rename(tmp_path / "s/records/ledger/of-another-store.txt")
    folder = folder_of(tmp_path / "s")
    shards = folder.ledger.read()
    half = Box((0, 0, 0), (16, 40, 50))
    counts = (*np.bincount(EXPECTED[: half.cells]).tolist(), 0)
    late = LedgerWriter(folder.ledger, lambda: None)
    for shard in (shards[-1], type(shards[0])(half, counts, "late", 0)):
        late.add(shard)
    late.close()
    assert_complete(scan(tmp_path / "s"), tmp_path / "s")
    flip_a_bit(store_path(tmp_path / "s/labels/c.3.0.0"))
    assert verified(tmp_path / "s").damaged == (half,)
    assert ed.open_scan(tmp_path / "s").scanned_cells == GRID.cells - half.cells
    assert_complete(scan(tmp_path / "s"), tmp_path / "s")


def test_a_driver_that_has_lost_its_lease_stops_and_leaves_its_successor_alone(store, monkeypatch):
    def be_taken_for_dead():
        monkeypatch.setattr(lease, "_held_here", set())
        scan(store, shard_cells=20_000)

    with pytest.raises(ed.RunError, match="no longer holds"):
        scan(store, Stripes(30_000, be_taken_for_dead))
    assert_complete(ed.open_scan(store), store)


def test_a_worker_that_sees_other_storage_is_refused_before_it_writes(tmp_path):
    stop_half_way(tmp_path / "s")
    subprocess.run(["cp", "-r", tmp_path / "s", tmp_path / "copy"], check=True)
    labels = folder_of(tmp_path / "s").labels.with_fresh_token()
    (tmp_path / "s").rename(tmp_path / "real")
    (tmp_path / "copy").rename(tmp_path / "s")
    before = sorted((tmp_path / "s/labels").iterdir())
    unscanned = next(each for each in Box.whole(CELLS).tiles(labels.chunk) if labels.read(each) is None)
    for act in (labels.prove_shared, lambda: labels.fill(unscanned, 0)):
        with pytest.raises(ed.RunError, match="does not see the same"):
            act()
    assert sorted((tmp_path / "s/labels").iterdir()) == before
