import numpy as np
import pytest


@pytest.fixture(scope="session")
def seeds(shared):
    table = np.loadtxt(shared / "tables" / "seeds_dataset.txt")
    return table[:, :7], table[:, 7].astype(int)
