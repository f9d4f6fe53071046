"""What a store costs: for each shard, for each chunk, and to take up again at 100,000 shards.

python -m benchmarks.store                  # in a temporary folder
python -m benchmarks.store s3://bucket/x    # or a folder. The large store is left there, for the next run
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import numpy as np
from sklearn.datasets import load_wine
from sklearn.linear_model import RidgeClassifier

import edcap_dist as ed
from edcap_dist.core.box import Box
from edcap_dist.core.shards import Reducer
from edcap_dist.store import manifest
from edcap_dist.store.folder import ScanFolder
from edcap_dist.store.labels import LABELS, Labels
from edcap_dist.store.ledger import Ledger, LedgerWriter
from edcap_dist.store.locations import store_path

MOST_SECONDS, MOST_MB = 5, 1000
CELLS, SHARD_CELLS, SHARDS_LEFT = 10, 100, 100
CHUNK, CHUNKS = (16, 12, 12, 12, 12, 12), 200
# A child's peak memory as the kernel reports it starts from its parent's, so the child reads its own.
CHILD = """
import json, re, sys, time
import edcap_dist as ed
from benchmarks.store import scan
began = time.perf_counter()
assert {call}(sys.argv[1]).finished
peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
print(json.dumps([time.perf_counter() - began, int(peak) / 1024]))
"""

X, Y = load_wine(return_X_y=True)
X = X[:, :7]
MODEL = RidgeClassifier().fit(X, Y)


def scan(store):
    return ed.scan(MODEL, X, Y, cells=CELLS, store=store, shard_cells=SHARD_CELLS, threads=8, details=False)


def seconds_of(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def taking_up(folder, shards):
    """Each in a fresh process, from the call to its report. Returns whether the targets are met."""
    met = True
    for title, call, undone in (
        ("report", "ed.open_scan", []),
        ("resume, finished", "scan", []),
        (f"resume, and scan the last {SHARDS_LEFT} shards", "scan", shards[-SHARDS_LEFT:]),
    ):
        runs = []
        for _ in range(3):
            if undone:
                folder.retract(undone)
            command = [sys.executable, "-c", CHILD.format(call=call), str(folder.path)]
            runs.append(json.loads(subprocess.check_output(command)))
        seconds, megabytes = map(median, zip(*runs, strict=True))
        print(f"{title}: {seconds:.2f} s, {megabytes:.0f} MB")
        met &= seconds < MOST_SECONDS and megabytes < MOST_MB
    return met


def shard_costs(scratch, folder, shards):
    done = Reducer(folder.grid.shape, folder.labels.classes)
    recorder = LedgerWriter(
        Ledger(scratch / "ledger", "benchmark", folder.grid.shape, folder.labels.classes), lambda: None
    )

    def record():
        for shard in shards:
            done.add(shard)
            recorder.add(shard)

    in_loop, closing = seconds_of(record), seconds_of(recorder.close)
    print(f"a shard, in the driver's loop: {1e6 * in_loop / len(shards):.1f} us")
    print(f"a shard, until all are durable: {1e6 * (in_loop + closing) / len(shards):.1f} us")


def chunk_costs(scratch):
    whole = Box.whole(CHUNK)
    centres = [np.linspace(X[:, axis].min(), X[:, axis].max(), side) for axis, side in enumerate(CHUNK)]
    points = whole.fill(np.empty((whole.cells, len(CHUNK))), centres)
    mixed = RidgeClassifier().fit(X[:, :6], Y).predict(points).astype(np.uint8).reshape(CHUNK)
    for threads in (1, 8):
        writing(scratch, threads, "a chunk of 4 MB", lambda labels, chunk: labels.write(chunk, mixed))
        writing(scratch, threads, "a uniform chunk", lambda labels, chunk: labels.fill(chunk, 1))
    labels = Labels(scratch, CHUNK, 3)
    token = seconds_of(lambda: [labels.with_fresh_token().prove_shared() for _ in range(50)]) / 50
    print(f"an actor's token, written and read: {1e3 * token:.2f} ms")


def writing(scratch, threads, title, write):
    chunks = list(Box.whole((CHUNKS * CHUNK[0], *CHUNK[1:])).tiles(CHUNK))
    labels = Labels(scratch, CHUNK, 3).with_fresh_token()
    (scratch / LABELS).make_folder()
    began = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(write, [labels] * CHUNKS, chunks))
    labels.flush()
    each = (time.perf_counter() - began) / CHUNKS
    size = len((scratch / LABELS / labels.file_name(chunks[0])).read())
    print(f"{title}, {threads} at once: {1e3 * each:.2f} ms for {size:,} bytes")
    scratch.delete_all()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("place", nargs="?")
    with tempfile.TemporaryDirectory() as temporary:
        place = store_path(parser.parse_args().place or temporary)
        store, scratch = place / "edcap-benchmark.zarr", place / "edcap-benchmark-scratch"
        print(f"{scan(store).shards:,} shards in {store}")
        folder = ScanFolder(store, manifest.read_attributes(store))
        shards = folder.ledger.read()
        met = taking_up(folder, shards)
        try:
            shard_costs(scratch, folder, shards)
            chunk_costs(scratch)
        finally:
            scratch.delete_all()
    sys.exit(0 if met else f"Missed: a store must be taken up within {MOST_SECONDS} s and {MOST_MB} MB.")


if __name__ == "__main__":
    main()
