from itertools import combinations, product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edcap_dist.classifiers.rmaggnet import ReedMuller
from edcap_dist.core.errors import InputError


def plotkin_words(r, m):
    """RM(r, m) by the (u, u + v) recursion, which the package does not use."""
    if r == 0:
        return {(0,) * 2**m, (1,) * 2**m}
    if r == m:
        return set(product((0, 1), repeat=2**m))
    pairs = product(plotkin_words(r, m - 1), plotkin_words(r - 1, m - 1))
    return {(*u, *(a ^ b for a, b in zip(u, v, strict=True))) for u, v in pairs}


def least_distance(words):
    return min(np.count_nonzero(a != b) for a, b in combinations(words, 2))


@pytest.mark.parametrize(("r", "m"), [(0, 3), (1, 1), (1, 3), (2, 3), (3, 3), (1, 4), (2, 4), (1, 5)])
def test_the_code_is_the_one_of_the_recursion(r, m):
    code, expected = ReedMuller(r, m), plotkin_words(r, m)
    assert set(map(tuple, code.choose(len(expected), seed=0).tolist())) == expected
    assert code.distance == min(sum(word) for word in expected if any(word))


def test_the_papers_codes():
    codes = [ReedMuller(1, 4), ReedMuller(2, 4), ReedMuller(1, 5)]
    assert [str(code).split(" = ")[1] for code in codes] == ["[16,5,8]", "[16,11,4]", "[32,6,16]"]
    assert [code.correctable for code in codes] == [3, 1, 7]
    assert codes[0].random_acceptance(10, 0) == pytest.approx(1.53e-4, rel=0.01)
    assert codes[2].random_acceptance(10, 0) == pytest.approx(2.33e-9, rel=0.01)


@pytest.mark.parametrize("correct", range(4))
def test_random_acceptance_is_the_share_of_all_bit_strings(correct):
    code = ReedMuller(1, 4)
    words = code.choose(7, seed=1).astype(int) @ (1 << np.arange(16))
    distances = np.bitwise_count(np.arange(1 << 16)[:, None] ^ words).min(axis=1)
    assert code.random_acceptance(7, correct) == np.mean(distances <= correct)


@given(st.sampled_from([(1, 3), (1, 4), (2, 4), (1, 5)]), st.integers(2, 16), st.integers(0, 1000))
def test_chosen_words_are_codewords_with_no_constant_bit(shape, classes, seed):
    words = ReedMuller(*shape).choose(classes, seed)
    assert set(map(tuple, words.tolist())) <= plotkin_words(*shape)
    assert (words.min(axis=0) < words.max(axis=0)).all()
    assert least_distance(words) >= words.shape[1] // 2


@pytest.mark.parametrize(
    ("r", "classes", "best"), [(1, 2, 16), (1, 3, 8), (2, 3, 10), (2, 4, 10), (2, 10, 8)]
)
def test_few_classes_get_the_best_distance_there_is(r, classes, best):
    assert [least_distance(ReedMuller(r, 4).choose(classes, seed)) for seed in range(5)] == [best] * 5


def test_r_selects_the_code():
    assert not set(map(tuple, ReedMuller(2, 4).choose(10, seed=0).tolist())) <= plotkin_words(1, 4)


@pytest.mark.parametrize(("classes", "r", "m"), [(2, 1, 4), (32, 1, 4), (33, 1, 5), (65, 1, 6), (100, 2, 4)])
def test_the_default_code_is_the_shortest_that_holds_the_classes(classes, r, m):
    assert ReedMuller.holding(classes, r) == ReedMuller(r, m)


def test_impossible_codes_are_refused():
    with pytest.raises(InputError, match="32 codewords, too few for 33 classes"):
        ReedMuller(1, 4).choose(33, seed=0)
    with pytest.raises(InputError, match="r is 5 where m is 4"):
        ReedMuller(5, 4)
    with pytest.raises(InputError, match="holds 3 classes"):
        ReedMuller.holding(3, r=0)


@pytest.mark.parametrize(("classes", "tasks"), [(4, 4), (7, 16), (10, 16)])
def test_members_get_different_tasks_where_the_classes_allow(classes, tasks):
    words = ReedMuller(1, 4).choose(classes, seed=0)
    assert len({tuple(bits ^ bits[0]) for bits in words.T}) >= tasks
