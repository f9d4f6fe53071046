"""Compiles an estimate's kernels on a second core, while the first lowers and examines the model."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

from edcap_dist.core.options import ScanOptions
from edcap_dist.engines.compiled.engine import CompiledEngine
from edcap_dist.engines.compiled.labelling import KernelKind
from edcap_dist.engines.devices.base import compiled_once
from edcap_dist.engines.devices.cpu import HOST
from edcap_dist.engines.faults import KernelFault
from edcap_dist.engines.forests import interpreter
from edcap_dist.engines.sampling import uniform
from edcap_dist.lowering import trees
from edcap_dist.lowering.calling.library import stages
from edcap_dist.lowering.prepared import PreparedModel


@contextmanager
def compiling_ahead(
    model: Any, cells: int, options: ScanOptions
) -> Iterator[Callable[[PreparedModel], object]]:
    """Starts on the kernels that serve every model, and gives a function that takes this one once it is prepared."""
    if not options.estimate or cells <= options.samples or options.threads == 1 or options.device == "cuda":
        yield lambda _: None
        return
    with ThreadPoolExecutor(1) as pool:
        started: list[Future[Any]] = [pool.submit(compiled_once, uniform.build, HOST)]
        # Lowering, which comes next, says what is wrong with a model that is not fitted.
        with suppress(AttributeError, IndexError):
            if options.engine == "auto" and trees.rule_for(stages(model)[-1]):
                started.append(pool.submit(compiled_once, interpreter.build, HOST, HOST.byte_lookup))
        yield lambda prepared: started.append(pool.submit(_compile, prepared))
        for each in started:
            each.result()


def _compile(prepared: PreparedModel) -> None:
    # The estimate meets the same fault, and deals with it.
    with suppress(KernelFault):
        if prepared.lowered is not None and isinstance(
            engine := prepared.engine(on_gpu=False), CompiledEngine
        ):
            engine.kernels.kernel(KernelKind.LIST, len(prepared.grid.axes))
