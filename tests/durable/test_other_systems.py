"""What Windows and macOS do differently, imitated. None of it has run there."""

import ast
import errno
import os
import pathlib
import sys
import time
from types import SimpleNamespace

import pytest
from sklearn.datasets import load_iris

import edcap_dist as ed
from edcap_dist.core import hardware
from edcap_dist.engines.devices import cpu
from edcap_dist.store import arrays
from edcap_dist.store.locations import disk, lease, store_path
from tests.durable.test_lease import driver
from tests.stores import assert_complete, scan, stop_half_way

UNIX_MODULES = {"fcntl", "resource", "pwd", "grp", "termios", "tty", "pty", "posix"}
UNIX_NAMES = {
    "fork",
    "getuid",
    "killpg",
    "setsid",
    "sysconf",
    "uname",
    "sched_getaffinity",
    "pthread_kill",
    "SIGKILL",
}


def pretend(monkeypatch, platform, *modules):
    """Only our own modules are deceived, since libraries would reach for what this machine lacks."""
    for module in modules:
        monkeypatch.setattr(module, "sys", SimpleNamespace(platform=platform, modules=sys.modules))


def refusal(number, winerror=None):
    error = OSError(number, os.strerror(number))
    error.winerror = winerror
    return error


@pytest.fixture
def windows(monkeypatch):
    """A folder cannot be opened, and every other attempt to replace or remove a file finds it open elsewhere."""
    pretend(monkeypatch, "win32", disk, lease, arrays, hardware, cpu)
    open_file, refused = os.open, set()

    def open_files_only(path, *arguments, **keywords):
        if os.path.isdir(path) and not keywords:
            raise refusal(errno.EACCES)
        return open_file(path, *arguments, **keywords)

    def contended(method):
        def attempt(path, *arguments, **keywords):
            if (
                arguments[0] if arguments else path
            ).is_file() and path.suffix + method.__name__ != ".partialunlink":
                refused.symmetric_difference_update({path})
                if path in refused:
                    raise refusal(errno.EACCES, 32)
            return method(path, *arguments, **keywords)

        return attempt

    monkeypatch.setattr(os, "open", open_files_only)
    for name in ("replace", "unlink"):
        monkeypatch.setattr(pathlib.Path, name, contended(getattr(pathlib.Path, name)))


def test_a_scan_continues_and_a_model_is_saved_on_windows(windows, tmp_path):
    stop_half_way(tmp_path / "s")
    assert_complete(scan(tmp_path / "s"), tmp_path / "s")
    assert not list(tmp_path.glob("s/.edcap-*"))
    for _ in range(2):
        ed.save_model(ed.EnAE(member="gaussian").fit(*load_iris(return_X_y=True)), tmp_path / "m.safetensors")


@pytest.mark.parametrize("error", [refusal(errno.EINVAL, 1), refusal(errno.ENOTSUP)])
def test_a_disk_without_hard_links_or_synced_folders_holds_a_store(error, tmp_path, monkeypatch):
    def refuse(*_):
        raise error

    sync = os.fsync
    monkeypatch.setattr(pathlib.Path, "hardlink_to", refuse)
    monkeypatch.setattr(os, "fsync", lambda file: refuse() if os.path.isdir(file) else sync(file))
    assert_complete(scan(tmp_path / "s"), tmp_path / "s")


def test_names_on_windows(windows, tmp_path):
    assert disk.DiskLocation(pathlib.PureWindowsPath(r"C:\runs\m.safetensors")).name == "m.safetensors"
    assert arrays.safe_names(["aux", "Con.1", "COM1", "auxin"]) == ["aux_", "Con_.1", "COM1_", "auxin"]


def test_a_holder_that_has_crashed_is_replaced_at_once_without_proc(tmp_path, monkeypatch, caplog):
    pretend(monkeypatch, "darwin", lease)
    with driver(tmp_path, "darwin") as process:
        with pytest.raises(ed.InputError, match=f"process {process.pid}"):
            scan(tmp_path)
        process.kill()
    assert lease._read(store_path(tmp_path), 1).is_local
    assert_complete(scan(tmp_path), tmp_path)
    assert "Waiting" not in caplog.text


def test_a_later_process_with_the_holders_number_is_not_the_holder():
    assert lease._still_runs(os.getpid(), time.time()) and not lease._still_runs(
        os.getpid(), time.time() - 1e6
    )


def test_kernels_fit_windows_smaller_stacks_and_are_timed_by_a_finer_clock(windows, monkeypatch):
    monkeypatch.setattr(time, "thread_time", lambda: 0.015625)
    device = cpu.Cpu()
    assert device.most_stack_bytes < device.stack_limit < 2_000_000 and device.clock() < device.clock()


def test_only_guarded_lines_use_what_windows_lacks():
    found = set()
    for file in pathlib.Path(ed.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = {getattr(node, "module", None), *(alias.name for alias in node.names)}
                found |= {(file.name, name) for name in names & UNIX_MODULES}
            elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in ("os", "signal"):
                found |= {(file.name, node.attr)} if node.attr in UNIX_NAMES else set()
    assert found == {
        ("hardware.py", "sched_getaffinity"),
        ("lease.py", "getuid"),
        ("lease.py", "pthread_kill"),
    }
