"""The driver's progress, workers and failures as Ray metrics, which a cluster's Prometheus collects."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# The kind, description and tags of each. Ray adds "ray_" before a name, and "_total" after a counter's.
_METRICS = {
    "edcap_progress": ("Gauge", "The share of the work that is done.", ("work", "unit")),
    "edcap_rate": ("Gauge", "Cells, samples, rows or epochs a second.", ("work", "unit")),
    "edcap_seconds_left": ("Gauge", "The time that the rest will take at that rate.", ("work", "unit")),
    "edcap_workers": ("Gauge", "Workers that are ready.", ()),
    "edcap_tasks": ("Counter", "Shards and batches that are finished.", ()),
    "edcap_failures": ("Counter", "Tasks that raised, and workers that were lost.", ("cause",)),
}
_published: dict[str, Any] = {}
_workers = 0


@contextmanager
def published() -> Iterator[None]:
    """Outside this, recording does nothing. A private Ray has nobody to read them."""
    if _published:
        yield
        return
    import ray
    from ray.util import metrics

    job = {"job_id": ray.get_runtime_context().get_job_id()}
    for name, (kind, description, tags) in _METRICS.items():
        metric = getattr(metrics, kind)(name, description, tag_keys=(*job, *tags))
        _published[name] = metric.set_default_tags(job)
    try:
        yield
    finally:
        _published.clear()


def gauge(name: str, value: float, **tags: str) -> None:
    if _published:
        _published[name].set(value, tags)


def count(name: str, **tags: str) -> None:
    if _published:
        _published[name].inc(1, tags)


def set_workers(workers: int) -> None:
    global _workers
    if workers != _workers:
        gauge("edcap_workers", _workers := workers)


def workers() -> int:
    """Those that work for this process now."""
    return _workers
