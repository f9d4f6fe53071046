"""The scan as a careful user would write it around torch, onnxruntime or scikit-learn.

Each peer gets the fastest of several batch sizes, layouts and ways to use the threads. Its points are
already scaled, and only the leading columns of a batch are rewritten from one batch to the next.
"""

import contextlib
import io
import itertools
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
import zarr
from sklearn.neural_network import MLPRegressor
from threadpoolctl import ThreadpoolController
from zarr.codecs import Crc32cCodec, ZstdCodec

from edcap_dist.core.box import Box, slab_shape

BATCHES = {"cpu": (1 << 12, 1 << 15, 1 << 18), "cuda": (1 << 22, 1 << 24)}
TRIAL_SECONDS = 0.15
_POOLS = ThreadpoolController()


class Module(torch.nn.Module):
    """A paper's model in float32, with its members side by side in one product or one after another."""

    def __init__(self, paper, stacked):
        super().__init__()
        self.paper, self.stacked = paper, stacked
        self.weights = torch.nn.ParameterList(torch.tensor(w, dtype=torch.float32) for w in paper.weights)
        self.biases = torch.nn.ParameterList(torch.tensor(b, dtype=torch.float32) for b in paper.biases)
        for name, value in paper.constants.items():
            self.register_buffer(
                name, torch.tensor(value, dtype=torch.float32 if value.dtype == float else None)
            )
        self.requires_grad_(False).eval()

    def forward(self, unit):
        activation = getattr(torch, self.paper.activation)

        def network(pick):
            values = unit
            for depth, (weights, biases) in enumerate(zip(self.weights, self.biases, strict=True)):
                values = activation(values) if depth else values
                values = (
                    values @ weights + biases[:, None]
                    if pick is None
                    else torch.addmm(biases[pick], values, weights[pick])
                )
            return values

        outputs = (
            network(None) if self.stacked else torch.stack([network(m) for m in range(len(self.weights[0]))])
        )
        constants = {name: getattr(self, name) for name in self.paper.constants}
        return self.paper.decide(unit, outputs, constants, torch).to(torch.uint8)


@dataclass
class Loop:
    """One way to run a peer."""

    predict: object  # from a batch of points to class indices
    batch: int
    callers: int  # Python threads; the library's own make up the rest
    threads: int
    device: str = "cpu"
    dtype: torch.dtype = torch.float32
    centres: list | None = None  # of each axis; by default, those of the unit cube

    def scan(self, shape, labels, store=None, seconds=None):
        """Counts by label. With `seconds`, stops after about that long; with `store`, keeps the labels."""
        slab = slab_shape(shape, self.batch)
        axes = self.centres or [(np.arange(n) + 0.5) / n for n in shape]
        centres = [torch.tensor(axis).to(self.device, self.dtype) for axis in axes]
        leading = sum(side < length for side, length in zip(slab, shape, strict=True))
        chunk = slab if store is None else store.chunks
        # A write of several chunks lets Zarr compress them in parallel.
        unit = (
            chunk if store is None or self.callers > 1 else slab_shape(shape, self.threads * np.prod(chunk))
        )
        parts, lock, began = Box.whole(shape).tiles(unit), threading.Lock(), time.perf_counter()

        def work(_):
            counts, buffers = torch.zeros(labels, dtype=torch.int64, device=self.device), {}
            while seconds is None or not buffers or time.perf_counter() - began < seconds:
                with lock:
                    part = next(parts, None)
                if part is None:
                    break
                kept = []
                for box, _ in part.slabs(self.batch):
                    if box.shape not in buffers:
                        buffers[box.shape] = box.fill(centres[0].new_empty(box.cells, len(shape)), centres)
                    points = buffers[box.shape]
                    for axis in range(leading):
                        points.view(box.shape[axis], -1, len(shape))[..., axis] = centres[axis][
                            box.slices[axis], None
                        ]
                    answers = self.predict(points)
                    counts += _count(answers, labels)
                    kept += [] if store is None else [answers]
                if store is not None:
                    store[part.slices] = torch.cat(kept).cpu().numpy().reshape(part.shape)
                if seconds is not None and self.device == "cuda":
                    torch.cuda.synchronize()
            return counts.cpu().numpy()

        with _library_threads(self.threads // self.callers), ThreadPoolExecutor(self.callers) as pool:
            return sum(pool.map(work, range(self.callers)))


def _count(answers, labels):
    if answers.is_cuda:
        return torch.histc(answers.int(), labels, 0, labels)
    values = answers.numpy()
    return torch.tensor([np.count_nonzero(values == label) for label in range(labels)])


@contextlib.contextmanager
def _library_threads(threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    with _POOLS.limit(limits=threads):
        yield
    torch.set_num_threads(before)


def fastest(loops, shape, labels):
    def rate(loop):
        loop.scan(shape, labels, seconds=TRIAL_SECONDS / 10)
        began = time.perf_counter()
        return loop.scan(shape, labels, seconds=TRIAL_SECONDS).sum() / (time.perf_counter() - began)

    return max(loops, key=rate)


def _ways(device, threads):
    return itertools.product(BATCHES[device], {1, threads} if device == "cpu" else {1})


def _layouts(paper):
    return (False, True) if len(paper.weights[0]) > 1 else (False,)


def torch_eager(paper, device, threads, shape, labels):
    """Each peer gives its best loop, and the seconds that it took to compile."""
    modules = [Module(paper, stacked).to(device) for stacked in _layouts(paper)]
    loops = [Loop(module, *way, threads, device) for module in modules for way in _ways(device, threads)]
    return fastest(loops, shape, labels), 0.0


def torch_compile(paper, device, threads, shape, labels):
    """Compiling is slow, so each layout is compiled for the batch and threads that suit eager torch."""
    eager, _ = torch_eager(paper, device, threads, shape, labels)
    torch.compiler.reset()
    loops, seconds = [], []
    for stacked in _layouts(paper):
        compiled = torch.compile(Module(paper, stacked).to(device), dynamic=False)
        began = time.perf_counter()
        Loop(compiled, eager.batch, 1, threads // eager.callers, device).scan(
            shape, labels, seconds=TRIAL_SECONDS / 10
        )
        seconds.append(time.perf_counter() - began)
        loops.append(Loop(compiled, eager.batch, eager.callers, threads, device))
    best = fastest(loops, shape, labels)
    return best, seconds[loops.index(best)]


def onnx_runtime(paper, device, threads, shape, labels):
    import onnxruntime

    loops, seconds = [], []
    for stacked in _layouts(paper):
        began, model = time.perf_counter(), io.BytesIO()
        with warnings.catch_warnings(action="ignore"):
            example, rows = (torch.zeros(8, len(shape)),), {"x": {0: "rows"}}
            torch.onnx.export(
                Module(paper, stacked), example, model, input_names=["x"], dynamic_axes=rows, dynamo=False
            )
        for batch, callers in _ways(device, threads):
            settings = onnxruntime.SessionOptions()
            settings.intra_op_num_threads, settings.log_severity_level = threads // callers, 3
            session = onnxruntime.InferenceSession(model.getvalue(), settings, ["CPUExecutionProvider"])
            loops.append(
                Loop(
                    lambda x, s=session: torch.from_numpy(s.run(None, {"x": x.numpy()})[0]),
                    batch,
                    callers,
                    threads,
                )
            )
            seconds.append(seconds[-1] if began is None else time.perf_counter() - began)
            began = None
    best = fastest(loops, shape, labels)
    return best, seconds[loops.index(best)]


def scikit_learn(paper, device, threads, shape, labels):
    members = []
    for index in range(len(paper.weights[0])):
        member = MLPRegressor(activation={"sigmoid": "logistic"}.get(paper.activation, paper.activation))
        member.coefs_ = [weights[index].astype(np.float32) for weights in paper.weights]
        member.intercepts_ = [biases[index].astype(np.float32) for biases in paper.biases]
        member.n_layers_, member.out_activation_, member.n_features_in_ = (
            len(paper.weights) + 1,
            "identity",
            len(shape),
        )
        members.append(member)

    def predict(points):
        unit = points.numpy()
        outputs = np.stack([member.predict(unit).reshape(len(unit), -1) for member in members])
        return torch.from_numpy(paper.decide(unit, outputs, paper.constants).astype(np.uint8))

    return fastest([Loop(predict, *way, threads) for way in _ways(device, threads)], shape, labels), 0.0


PEERS = {
    "cpu": {
        "torch eager": torch_eager,
        "torch.compile": torch_compile,
        "onnxruntime": onnx_runtime,
        "scikit-learn": scikit_learn,
    },
    "cuda": {"torch eager": torch_eager, "torch.compile": torch_compile},
}


def create_store(path, shape, chunks):
    """The same array, chunks and codecs as the package writes."""
    return zarr.create_array(
        path,
        shape=shape,
        chunks=chunks,
        dtype="uint8",
        fill_value=255,
        compressors=[ZstdCodec(level=1), Crc32cCodec()],
        chunk_key_encoding={"name": "default", "separator": "."},
        config={"write_empty_chunks": True},
    )
