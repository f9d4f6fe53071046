"""Watching other processes, and stopping them part of the way through."""

import subprocess
import time

import psutil


def wait_for(condition, process=None, seconds=240):
    """Fails at once if the process, which should bring the condition about, has ended."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert process is None or process.poll() is None or condition(), process.communicate()
        assert time.monotonic() < deadline, f"Nothing came of {seconds} s of waiting."
        time.sleep(0.01)
    return result


def command_line(process):
    """Empty once the process has ended."""
    try:
        return " ".join(process.cmdline())
    except psutil.Error:
        return ""


def signal_once_under_way(command, records, signal, shards=3):
    """Returns the exit code and standard error."""
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and _lines(records) < shards:
            time.sleep(0.005)
        process.send_signal(signal)
        errors = process.communicate()[1]
    return process.returncode, errors


def _lines(records):
    return sum(file.read_bytes().count(b"\n") for file in records.glob("ledger/*.txt"))
