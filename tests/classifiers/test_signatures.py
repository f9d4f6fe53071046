"""An editor shows every keyword of an estimator, with its type and its description."""

import inspect
import re

import pytest

import edcap_dist as ed
from edcap_dist.classifiers.kinds import KINDS


@pytest.mark.parametrize("estimator", [*KINDS.values(), ed.Guard])
def test_every_keyword_is_typed_and_documented(estimator):
    parameters = inspect.signature(estimator).parameters
    assert all(each.annotation is not each.empty for each in parameters.values())
    section = re.search(r"Parameters\n-+\n(.*?)\n\nAttributes\n", inspect.getdoc(estimator), re.S)[1]
    headings = [line.partition(" : ")[0] for line in section.splitlines() if not line.startswith(" ")]
    assert sorted(", ".join(headings).split(", ")) == sorted(parameters)
