import errno
import json
import os
import pickle
import socket
import subprocess
import sys
import traceback
from pathlib import Path

import numpy as np
import pytest
import xarray
from sklearn.datasets import load_iris

import edcap_dist as ed
from edcap_dist.store.locations import bucket as bucket_module
from edcap_dist.store.locations import store_path
from tests import s3
from tests.stores import EXPECTED, as_zarr, scan

SECRETS = (s3.ACCESS_KEY, s3.SECRET_KEY, s3.SESSION_TOKEN)


def test_a_disk_and_a_bucket_behave_alike(store):
    root = store_path(store)
    file = root / "température 100%" / "a+b #1"
    assert (file.read(), file.exists(), root.names()) == (None, False, [])
    file.write(b"old")
    file.write(b"new")
    assert (file.create(b"other"), file.create(b"new"), (root / "b").create(b"")) == (False, True, True)
    assert (file.read(), file.exists(), file.parent.exists()) == (b"new", True, False)
    assert sorted(root.names()) == ["b", "température 100%"] and file.parent.names() == [file.name]
    assert pickle.loads(pickle.dumps(file)) == file and store_path(f"{store}/") == root
    (root.parent / "s2").write(b"a neighbour")
    (root / "absent").delete()
    root.delete_all()
    assert root.parent.names() == ["s2"]


def test_odd_names_are_folders_or_are_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert store_path("~$nobody/s").local == tmp_path / "~$nobody/s"
    with pytest.raises(ed.InputError, match="NUL"):
        store_path("a\0b")


def test_a_disk_without_hard_links_serves(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    file = store_path(tmp_path) / "file"
    assert (file.create(b"first"), file.create(b"second"), file.read()) == (True, False, b"first")


def test_labels_are_on_the_disk_before_the_ledger_counts_them(tmp_path, monkeypatch):
    flushed, listed, fsync = set(), set(), os.fsync

    def watch(descriptor):
        path = Path(os.readlink(f"/proc/self/fd/{descriptor}"))
        names = set(os.listdir(path)) if path == tmp_path / "labels" else set()
        if path.parent.name == "ledger":
            shards = [json.loads(line.split(maxsplit=1)[1]) for line in path.read_text().splitlines()]
            chunks = [f"c.{each['start'][0] // (each['stop'][0] - each['start'][0])}.0.0" for each in shards]
            assert all(
                name in listed and (tmp_path / "labels" / name).stat().st_ino in flushed for name in chunks
            )
        fsync(descriptor)
        flushed.add(os.fstat(descriptor).st_ino)
        listed.update(names)

    monkeypatch.setattr(os, "fsync", watch)
    scan(tmp_path)
    assert {page.stat().st_ino for page in (tmp_path / "records/ledger").iterdir()} < flushed


def test_xarray_reads_a_store_in_a_bucket_that_holds_no_credentials(bucket, capfd):
    report = scan(f"{bucket}/runs/s", progress=True)
    np.testing.assert_array_equal(
        xarray.open_zarr(as_zarr(f"{bucket}/runs/s")).labels.values.ravel(), EXPECTED
    )
    files = as_zarr(bucket).store
    written = [bytes(files.get(entry["path"]).bytes()) for entry in files.list().collect()]
    shown = f"{report!r} {report.to_dict()} {capfd.readouterr()}"
    everything = b"".join([*written, shown.encode(), pickle.dumps(store_path(bucket))])
    assert bucket in shown and not any(secret.encode() in everything for secret in SECRETS)


def test_what_else_is_in_a_bucket_is_left_alone(bucket):
    root = store_path(bucket)
    (root / "papers/thesis.tex").write(b"years of work")
    for url in (bucket, f"{bucket}/papers", f"{bucket}/papers/thesis.tex"):
        with pytest.raises(ed.InputError, match="not an edcap-dist store"):
            scan(url)
    with pytest.raises(ed.InputError, match="no scan"):
        ed.open_scan(f"{bucket}/pap")
    assert [entry["path"] for entry in as_zarr(bucket).store.list().collect()] == ["papers/thesis.tex"]


def test_a_folder_that_the_server_lets_one_get_is_no_file(bucket, s3_server, monkeypatch):
    def as_seaweedfs(method, path, _):
        return (200, b"") if method == "GET" and path.endswith("/s") else None

    with s3.proxy(s3_server, as_seaweedfs) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        assert not store_path(f"{bucket}/s").exists()


def everything_about(error):
    assert error.__context__ is None
    return "".join(traceback.format_exception(error))


@pytest.mark.parametrize(
    "url",
    [
        "s3://key:hunter2@bucket/s",
        "s3://key:hun/ter2@bucket/s",
        "s3://hunter2@bucket",
        "s3://bucket/s?X-Amz-Signature=hunter2",
        "https://key:hunter2@127.0.0.1/bucket",
        " s3://key:hunter2@bucket",
        Path("s3://key:hunter2@bucket/s"),
        "s3://",
    ],
)
def test_a_url_with_a_secret_is_refused_without_repeating_it(url, bucket, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ed.InputError, match="AWS_SECRET_ACCESS_KEY") as refusal:
        scan(url)
    assert "ter2" not in everything_about(refusal.value) and not list(tmp_path.iterdir())


def test_a_servers_refusal_is_named_without_the_credentials_that_it_quotes(bucket, s3_server, monkeypatch):
    def refuse(method, path, headers):
        return 403, f"<Error><Code>SignatureDoesNotMatch</Code>{headers}</Error>".encode()

    with s3.proxy(s3_server, refuse) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url.replace("://", "://user:hunter2@"))
        with pytest.raises(ed.InputError, match="403 SignatureDoesNotMatch") as refusal:
            scan(bucket)
    assert not any(secret in everything_about(refusal.value) for secret in (*SECRETS, "hunter2"))


def test_mistakes_in_the_settings_are_named(bucket, monkeypatch, tmp_path):
    with pytest.raises(ed.InputError, match="no such bucket"):
        scan("s3://mistyped/s")
    monkeypatch.setattr(bucket_module, "_IMPATIENT_SECONDS", 0.3)
    with socket.socket() as deaf, monkeypatch.context() as patch:
        deaf.bind(("127.0.0.1", 0))
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(ed.RunError, match="cannot be reached"):
            scan(bucket)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"):
        monkeypatch.delenv(name)
    with pytest.raises(ed.InputError, match="no credentials"):
        scan(bucket)
    monkeypatch.setenv("AWS_PROFILE", "lab")
    with pytest.raises(ed.InputError, match="ProfileNotFound"):
        scan(bucket)
    (tmp_path / "credentials").write_text("[lab]\naws_access_key_id = dummy\naws_secret_access_key = dummy\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    assert store_path(bucket).names() == []


def test_training_continues_from_checkpoints_in_a_bucket(bucket):
    X, y = load_iris(return_X_y=True)
    model, seen = ed.Ensemble(n_members=2, epochs=20, random_state=None), []
    outputs = model.fit(X, y, checkpoints=f"{bucket}/run").member_outputs(X)
    again = model.fit(X, y, checkpoints=f"{bucket}/run", progress=lambda done, _: seen.append(done))
    assert seen == [20, 40] and np.array_equal(again.member_outputs(X), outputs)
    with pytest.raises(ed.InputError, match="no such bucket"):
        model.fit(X, y, checkpoints="s3://mistyped/run")


def test_a_scan_without_a_store_loads_no_storage_library():
    script = """
import sys, edcap_dist as ed
ed.scan(lambda x: x[:, 0] > 0.5, grid=ed.Grid([(0, 1)], 4))
assert not {"zarr", "numcodecs", "obstore", "boto3"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
