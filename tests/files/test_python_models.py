"""Loading a model's code leaves the libraries of the process alone. Each case has a process of its own."""

import os
import subprocess
import sys

import pytest

from tests.nodes import ROOT

FILES = {
    "libraries/shapes/__init__.py": "class Shape: pass\ndef model(): return 'library'",
    "libraries/shapes/round.py": "",
    "libraries/wheel_of_mine.py": "import shapes\nclass Wheel: pass",
    "libraries/wheel_of_mine-1.dist-info/RECORD": "wheel_of_mine.py,,\n",
    "one/first.py": "import shapes.round, wheel_of_mine, tools\ndef model(): return shapes.model()",
    "one/tools.py": "class Tool: pass",
    "two/second.py": "def model(): return 'second'",
    "two/tools/rows.csv": "",
    "three/third.py": "import shapes\ndef model(): return shapes.model()",
    "three/shapes.py": "def model(): return 'its own'",
}
START = "import pickle, sys, cloudpickle\nfrom edcap_dist.files.foreign.python_models import load\n"
CASES = {
    "a library that was named": """
import shapes.round
load('shapes', 'model'), load('two/second.py', 'model')
assert sys.modules['shapes'] is shapes and sys.modules['shapes.round'] is shapes.round
assert type(pickle.loads(pickle.dumps(shapes.Shape()))) is shapes.Shape
""",
    "another model's modules": """
first = load('one/first.py', 'model')
before = dict(sys.modules)
load('two/second.py', 'model')
assert 'tools' in before and all(sys.modules.get(name) is module for name, module in before.items())
assert load('one/first.py', 'model') is first
""",
    "a library with the name of a model's own module": """
library = load('shapes.round', '__name__') and sys.modules['shapes']
third = load('three/third.py', 'model')
import shapes.round
assert shapes is library and (shapes.model(), third()) == ('library', 'its own')
assert pickle.loads(cloudpickle.dumps(third))() == 'its own'
""",
    "an installed library travels by name": """
wheel = load('wheel_of_mine', 'Wheel')
assert cloudpickle.dumps(wheel, 5) == pickle.dumps(wheel, 5)
""",
}


@pytest.mark.parametrize("case", CASES)
def test_loading_a_model_keeps_other_modules(case, tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    environment = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{tmp_path / 'libraries'}"}
    command = [sys.executable, "-c", START + CASES[case]]
    run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
