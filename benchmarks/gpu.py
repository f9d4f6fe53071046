"""Checks this machine's GPU: its tests, and then the benchmarks in order of importance. `make gpu` runs it.

python -m benchmarks.gpu                  # all the parts that are still to do
python -m benchmarks.gpu --parts 1        # only the next, which takes under ten minutes
python -m benchmarks.gpu --again --mnist FOLDER

Each part's log and result are kept in out/gpu. After each part, the table in docs/benchmarks.md is written again.
"""

import argparse
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from edcap_dist.core import hardware
from edcap_dist.core.errors import RunError

ROOT = Path(__file__).parents[1]
SHARED = Path(os.environ.get("EDCAP_SHARED_DATA", ROOT.parent / "shared" / "data"))
BEGIN, END = "<!-- make gpu writes from here -->", "<!-- to here -->"
PART_SECONDS, STOP_SECONDS, MOST_TURNS = 540, 45, 24
MET, MISSED, FAILED, UNFINISHED, TOO_SLOW = "met", "missed", "failed", "unfinished", "timed out"
# The lines of a log that hold its results.
FIGURES = re.compile(r"target|^  edcap-dist |^\| \w+ \| \d|^\d+ (passed|failed)|^\d actor")


@dataclass(frozen=True)
class Part:
    title: str
    command: str  # after `python -m`, with {data} for a table's name and {mnist} for MNIST's folder
    target: str = ""
    continues: bool = False  # whether running it again goes on where it was stopped


def _scan(title, model, cells, stored_cells, target):
    flags = f"--models {model} --cells {cells} --stored-cells {stored_cells}"
    return Part(
        title, f"benchmarks.scan --device cuda --data {{data}} {flags}", f"{target}x; with labels, 3x"
    )


_PRUNED = "benchmarks.pruning --device cuda --data {data} --cases enae --no-peers"
TESTS = [
    Part("tests of the kernels", "pytest -q tests/gpu/test_kernels.py tests/gpu/test_scan.py"),
    Part(
        "the other tests",
        "pytest -q tests/gpu --ignore tests/gpu/test_kernels.py --ignore tests/gpu/test_scan.py",
    ),
]
BENCHMARKS = [
    Part("pruned EnAE, 48^7", f"{_PRUNED} --cells 48 --most-seconds 0.4", "0.4 s"),
    Part("pruned EnAE, 100^7", f"{_PRUNED} --cells 100 --most-seconds 60 --repeats 1", "60 s"),
    Part("estimates", "benchmarks.gpu_estimates", "10x"),
    _scan("plain EnAE", "enae", 28, 20, 50),
    _scan("MLP", "mlp", 34, 22, 50),
    Part("trees", "benchmarks.trees --device cuda --data {data} --cells 32", "2x nvForest"),
    _scan("RMAggNet", "rmaggnet", 24, 20, 20),
    _scan("Ensemble", "ensemble", 24, 20, 20),
    Part(
        "networks", "benchmarks.networks --device cuda --data {data} --models 64x2 256x2 --cells 24", "2x, 1x"
    ),
    Part("SVMs and neighbours", "benchmarks.models --device cuda --data {data} --cells 24", "2x"),
    Part("Ray actors storing labels", "benchmarks.cluster --device cuda", "3 billion cells a second"),
    Part("training on MNIST", "benchmarks.training --mnist {mnist}", "10x"),
    Part("attacks on MNIST", "benchmarks.attacks {mnist} --device cuda", "2x Foolbox"),
    Part(
        "the MNIST job at full size", "edcap_dist run jobs/papers/mnist.toml --data {mnist}", "it ends", True
    ),
]


class Session:
    """The parts, with the results that they have had on this hardware."""

    def __init__(self, parts, machine, folder, page, values):
        self.parts, self._machine, self._folder, self._page, self._values = (
            parts,
            machine,
            folder,
            page,
            values,
        )
        folder.mkdir(parents=True, exist_ok=True)
        self._file = folder / "results.json"
        earlier = json.loads(self._file.read_text()) if self._file.exists() else {}
        self.results = earlier["results"] if earlier.get("machine") == machine else {}

    def run(self, most_parts=None):
        """Returns whether everything that has run is met. No benchmark runs behind a test that has failed."""
        pending = [part for part in self.parts if self._can_run(part) and self._is_open(part)]
        turns = 0
        while pending and turns != most_parts:
            part, turns = pending[0], turns + 1
            print(f"{part.title}: python -m {self._command(part)}", flush=True)
            result = self.results[part.title] = self._turn(part)
            print(
                *result["figures"],
                f"{result['outcome']} after {result['seconds']:.0f} s\n",
                sep="\n",
                flush=True,
            )
            self._save()
            if result["outcome"] != UNFINISHED:
                pending.pop(0)
            if not part.target and result["outcome"] != MET:
                break
        print(
            f"{len(pending)} parts are still to do. The logs are in {self._folder}, and the table in {self._page}."
        )
        return all(each["outcome"] in (MET, UNFINISHED) for each in self.results.values())

    def table(self):
        lines = [
            f"**{self._machine}**",
            "",
            "| part | target | result | seconds | figures |",
            "|---|---|---|---|---|",
        ]
        for part in self.parts:
            why = "**not run**" if self._can_run(part) else "**not run**: it needs MNIST"
            result = self.results.get(part.title, {"outcome": why, "seconds": 0, "figures": []})
            figures = "<br>".join(" ".join(each.replace("|", " ").split()) for each in result["figures"])
            seconds = f"{result['seconds']:.0f}" if part.title in self.results else ""
            lines.append(
                f"| {part.title} | {part.target or 'all pass'} | {result['outcome']} | {seconds} | {figures} |"
            )
        return "\n".join(lines)

    def _can_run(self, part):
        return "{mnist}" not in part.command or self._values["mnist"] is not None

    def _is_open(self, part):
        outcome = self.results.get(part.title, {}).get("outcome")
        return outcome in (None, UNFINISHED) or (not part.target and outcome != MET)

    def _command(self, part):
        return part.command.format(**{name: shlex.quote(str(value)) for name, value in self._values.items()})

    def _turn(self, part):
        earlier = self.results.get(part.title) if part.continues else None
        log, began = self._folder / f"{re.sub(r'[^a-z0-9]+', '-', part.title.lower())}.log", time.monotonic()
        with log.open("w") as file:
            code = _run_briefly([sys.executable, "-u", "-m", *shlex.split(self._command(part))], file)
        lines = log.read_text(errors="replace").splitlines()
        figures = [line for line in lines if FIGURES.search(line) and line != "A target was missed."]
        turns = earlier["turns"] + 1 if earlier else 1
        if code is None:
            outcome = UNFINISHED if part.continues and turns < MOST_TURNS else TOO_SLOW
        else:
            outcome = MET if code == 0 else MISSED if lines[-1:] == ["A target was missed."] else FAILED
        seconds = time.monotonic() - began + (earlier["seconds"] if earlier else 0)
        figures += lines[-1:] if outcome == FAILED and lines[-1:] != figures[-1:] else []
        return {"outcome": outcome, "seconds": seconds, "turns": turns, "figures": figures}

    def _save(self):
        self._file.write_text(json.dumps({"machine": self._machine, "results": self.results}, indent=1))
        before, _, rest = self._page.read_text(encoding="utf-8").partition(BEGIN)
        after = rest.partition(END)[2]
        self._page.write_text(f"{before}{BEGIN}\n{self.table()}\n\n{END}{after}", encoding="utf-8")


def _run_briefly(command, log):
    """The exit code, or None if it had to be stopped. It is asked first, so that it keeps its finished work."""
    with subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log, start_new_session=True) as process:
        try:
            return process.wait(PART_SECONDS)
        except subprocess.TimeoutExpired:
            return None
        finally:
            if process.poll() is None:
                process.terminate()
                try:
                    process.wait(STOP_SECONDS)
                except subprocess.TimeoutExpired:
                    os.killpg(process.pid, signal.SIGKILL)


def this_machine():
    """Without a GPU the tests would pass on the emulator, so that is an error."""
    if not hardware.has_gpu():
        sys.exit("torch finds no GPU on this machine.")
    import torch

    try:
        name = torch.cuda.get_device_name(hardware.current_gpu())
    except RunError as error:
        sys.exit(str(error))
    return f"{name}, with {hardware.cores()} host cores and torch {torch.__version__}"


def main():
    mnist = SHARED / "images" / "mnist"
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--parts", type=int, help="the most to run now")
    parser.add_argument("--again", action="store_true", help="forget the earlier results")
    parser.add_argument("--mnist", type=Path, default=mnist if mnist.is_dir() else None, help="its IDX files")
    arguments = parser.parse_args()
    values = {
        "data": "seeds" if (SHARED / "seeds-models").is_dir() else "wine",
        "mnist": arguments.mnist and arguments.mnist.resolve(),
    }
    machine = f"{this_machine()}; models of {values['data'].title()}"
    session = Session(
        TESTS + BENCHMARKS, machine, ROOT / "out" / "gpu", ROOT / "docs" / "benchmarks.md", values
    )
    if arguments.again:
        session.results.clear()
    sys.exit(0 if session.run(arguments.parts) else "A test failed, or a target was missed.")


if __name__ == "__main__":
    main()
