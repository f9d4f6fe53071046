"""What a guard would accept at other recalls than its own."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from msgspec import structs

from edcap_dist.audit.request import ScanRequest
from edcap_dist.report.operating_points import operating_point
from edcap_dist.report.report import Report
from edcap_dist.store.findings import RecallCurve

# Each costs a kernel and a pass over the rows, so only the first two that are not the guard's own are tried.
_RECALLS = (0.9, 0.99, 0.97)
# Excess changes by powers of ten from one recall to the next, so a rough estimate shows the curve.
_SAMPLES = 1 << 13

Scan = Callable[[ScanRequest, Mapping[str, Any]], list[Report]]


def recall_curve(scan: Scan, request: ScanRequest, model: Any) -> RecallCurve | None:
    """Small estimates on the request's grid. None unless the model, or a pipeline's last step, has a recall to set."""
    guard = model.steps[-1][1] if type(model).__name__ == "Pipeline" else model
    if request.table is None or not getattr(guard, "is_calibrated", False):
        return None
    options = structs.replace(
        request.options, estimate=True, samples=_SAMPLES, precision=None, random_state=0
    )
    small = ScanRequest(request.table, request.test, options, request.grid)
    recalls = [recall for recall in _RECALLS if recall != guard.recall][:2]
    reports = scan(small, {str(recall): _with_guard(model, guard, guard.at(recall)) for recall in recalls})
    return RecallCurve(float(guard.recall), list(map(operating_point, recalls, reports)))


def _with_guard(model: Any, guard: Any, other: Any) -> Any:
    if model is guard:
        return other
    pipeline = copy.copy(model)
    pipeline.steps = [*model.steps[:-1], (model.steps[-1][0], other)]
    return pipeline
