import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edcap_dist.core.box import Box, slab_shape
from edcap_dist.core.errors import RunError
from edcap_dist.core.shards import FinishedShard, Partition, Reducer, Shard


def finished(shard):
    return FinishedShard(shard.box, (shard.box.cells, 0), "test", shard.first)


def halved(partition, shard, most_cells):
    halves = partition.halves(shard) if shard.box.cells > most_cells else ()
    yield from (
        (part for half in halves for part in halved(partition, half, most_cells)) if halves else [shard]
    )


@settings(max_examples=100)
@given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.integers(1, 60), st.randoms())
def test_runs_with_any_shard_sizes_cover_each_cell_once_in_whole_chunks(shape, chunk_cells, random):
    partition = Partition(tuple(shape), slab_shape(shape, chunk_cells))
    done, visits = Reducer(tuple(shape), 1), np.zeros(shape, int)
    for last_run in (False, False, True):
        size = random.choice([1, 30, 200, 10_000])
        shards = [part for shard in partition.untouched(done) for part in halved(partition, shard, size)]
        assert len(shards) == sum(partition.count(shard, size) for shard in partition.untouched(done))
        for shard in random.sample(shards, len(shards) if last_run else len(shards) // 2):
            assert not done.finished
            assert all(
                start % side == 0 for start, side in zip(shard.box.start, partition.chunk, strict=True)
            )
            done.add(finished(shard))
            visits[shard.box.slices] += 1
    assert done.finished and (visits == 1).all() and done.counts == [visits.size, 0]


def test_a_huge_grid_is_never_listed():
    partition = Partition((100,) * 9, (1,) * 6 + (100,) * 3)
    (whole,) = partition.untouched(Reducer((100,) * 9, 1))
    assert partition.count(whole, 10**6) == 10**12
    assert next(halved(partition, whole, 10**6)).box.shape == partition.chunk


def test_the_reducer_refuses_overlaps_and_wrong_sums():
    done = Reducer((4, 4), 1)
    done.add(finished(Shard(Box((0, 0), (2, 4)), 0)))
    with pytest.raises(RunError, match="overlaps"):
        done.add(finished(Shard(Box((0, 2), (2, 4)), 4)))
    with pytest.raises(RunError, match="do not add up"):
        done.add(FinishedShard(Box((2, 0), (4, 4)), (7, 0), "test", 8))
