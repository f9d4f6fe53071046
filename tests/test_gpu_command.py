"""The driver of `make gpu`, with parts that need no GPU."""

import argparse
import runpy
import shlex
import sys

import pytest

from benchmarks import gpu
from benchmarks.gpu import BEGIN, END, Part, Session
from edcap_dist.cli.parser import build_parser

PARTS = {
    "passes": "print('3 passed in 1 s')",
    "fails": "print('1 failed, 2 passed in 1 s'); exit(1)",
    "misses": "print('title\\n  1.5x the peer; the target is 2x: MISSED'); exit('A target was missed.')",
    "crashes": "raise OSError('no | driver')",
    "hangs": "import signal, time; signal.signal(signal.SIGTERM, signal.SIG_IGN); time.sleep(60)",
    "continues": "import os, time\nif not os.path.exists(mark := __file__ + '.begun'): os.mkdir(mark); time.sleep(60)",
}


@pytest.fixture
def session(tmp_path, monkeypatch):
    for name, code in PARTS.items():
        (tmp_path / f"{name}.py").write_text(code)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    (tmp_path / "page.md").write_text(f"Before.\n{BEGIN}\nstale\n{END}\nAfter.\n")
    return lambda parts, machine="A card": Session(
        parts, machine, tmp_path / "out", tmp_path / "page.md", {"mnist": None}
    )


def outcomes(session):
    return {title: result["outcome"] for title, result in session.results.items()}


def test_the_parts_run_in_turn_over_several_calls_and_fill_the_table(session, tmp_path):
    parts = [Part("tests", "passes"), *(Part(name, name, "2x") for name in ("misses", "crashes"))]
    parts.append(Part("images", "passes {mnist}", "2x"))
    assert session(parts).run(1) and "| misses | 2x | **not run** |" in (tmp_path / "page.md").read_text()
    (tmp_path / "passes.py").unlink()
    assert not (second := session(parts)).run()
    assert outcomes(second) == {"tests": "met", "misses": "missed", "crashes": "failed"}
    page = (tmp_path / "page.md").read_text()
    assert page.startswith(f"Before.\n{BEGIN}\n**A card**") and page.endswith(f"{END}\nAfter.\n")
    assert all(text in page for text in ("3 passed", "1.5x the peer", "OSError: no driver", "it needs MNIST"))
    assert "stale" not in page and not session(parts, "Another card").results


def test_no_benchmark_runs_until_the_tests_pass(session, tmp_path):
    parts = [Part("tests", "fails"), Part("speed", "passes", "2x")]
    assert not (first := session(parts)).run() and outcomes(first) == {"tests": "failed"}
    (tmp_path / "fails.py").write_text(PARTS["passes"] + " # mended")
    assert session(parts).run()


def test_a_part_is_stopped_at_its_limit_and_continues_if_it_can(session, monkeypatch):
    assert gpu.PART_SECONDS + gpu.STOP_SECONDS < 600
    monkeypatch.setattr(gpu, "PART_SECONDS", 2)
    monkeypatch.setattr(gpu, "STOP_SECONDS", 0.1)
    (running := session([Part("hangs", "hangs", "2x"), Part("job", "continues", "it ends", True)])).run()
    assert outcomes(running) == {"hangs": "timed out", "job": "met"} and running.results["job"]["turns"] > 1


def test_a_machine_without_a_gpu_gets_no_table(monkeypatch):
    monkeypatch.setattr(gpu.hardware, "has_gpu", lambda: False)
    monkeypatch.setattr(sys, "argv", ["gpu"])
    with pytest.raises(SystemExit, match="no GPU"):
        gpu.main()


def test_the_docs_have_a_row_for_each_part():
    table = (gpu.ROOT / "docs/benchmarks.md").read_text().partition(BEGIN)[2].partition(END)[0]
    assert all(f"| {part.title} |" in table for part in gpu.TESTS + gpu.BENCHMARKS)


class Parsed(Exception):
    pass


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize("part", gpu.BENCHMARKS, ids=lambda part: part.title)
def test_each_command_takes_its_flags(part, monkeypatch):
    module, *arguments = shlex.split(part.command.format(data="wine", mnist="folder"))
    if module == "edcap_dist":
        assert (gpu.ROOT / build_parser().parse_args(arguments).job).exists()
        return
    parse = argparse.ArgumentParser.parse_args

    def only_parse(parser):
        raise Parsed(parse(parser, arguments))

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", only_parse)
    with pytest.raises(Parsed):
        try:
            runpy.run_module(module, run_name="__main__")
        except ModuleNotFoundError as error:
            pytest.skip(f"{error.name} is of the bench extra")
