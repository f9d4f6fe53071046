"""Compiles an estimate's kernels on a second core, while the first examines the model."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from edcap_dist.core.options import ScanOptions
from edcap_dist.engines.compiled.engine import CompiledEngine
from edcap_dist.engines.compiled.labelling import KernelKind
from edcap_dist.engines.devices.base import compiled_once
from edcap_dist.engines.faults import KernelFault
from edcap_dist.engines.sampling import uniform
from edcap_dist.lowering.prepared import PreparedModel


@contextmanager
def compiling_ahead(prepared: PreparedModel, options: ScanOptions) -> Iterator[None]:
    if prepared.lowered is None or options.threads == 1 or options.device == "cuda":
        yield
        return
    with ThreadPoolExecutor(1) as pool:
        compiling = pool.submit(_compile, prepared)
        yield
        compiling.result()


def _compile(prepared: PreparedModel) -> None:
    engine = prepared.engine(on_gpu=False)
    assert isinstance(engine, CompiledEngine)
    # The estimate meets the same fault, and deals with it.
    with suppress(KernelFault):
        engine.kernels.kernel(KernelKind.LIST, len(prepared.grid.axes))
    compiled_once(uniform.build, engine.list_device)
