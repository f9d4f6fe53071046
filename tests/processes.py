"""Running a scan in a process of its own, and stopping it part of the way through."""

import subprocess
import time


def signal_once_under_way(command, ledger, signal, shards=3):
    """Returns the exit code and standard error."""
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and _lines(ledger.parent) < shards:
            time.sleep(0.005)
        process.send_signal(signal)
        errors = process.communicate()[1]
    return process.returncode, errors


def _lines(records):
    files = [*records.glob("ledger.txt"), *records.glob("ledger/*.txt")]
    return sum(file.read_bytes().count(b"\n") for file in files)
