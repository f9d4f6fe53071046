"""Runs tasks on a cluster with one GPU. Each CPU finishes one task and then stalls, as if on a shard far too big."""

import itertools
import json
import os
import sys
import time
from dataclasses import dataclass

import numpy as np
import ray
from sklearn.linear_model import RidgeClassifier

import edcap_dist as ed
from edcap_dist.core.options import ScanOptions
from edcap_dist.lowering.prepared import PreparedModel, prepare
from edcap_dist.runtime.backend import Backend
from edcap_dist.scanning.worker import labelling


class WithoutCuda(PreparedModel):
    def engine(self, on_gpu):
        return super().engine(False)


class BrokenCuda(PreparedModel):
    def engine(self, on_gpu):
        if on_gpu:
            raise RuntimeError("no kernel image")
        return super().engine(False)


@dataclass
class Task:
    number: int

    def __call__(self, worker):
        gpus = len(ray.get_gpu_ids())
        time.sleep(3600 if not gpus and hasattr(worker, "tired") else 0.02)
        worker.tired = True
        assert (os.environ.get("CUDA_VISIBLE_DEVICES") == "") == (not gpus)
        return self.number, int(os.environ["NODE"]), gpus, int(os.environ["OMP_NUM_THREADS"])


if __name__ == "__main__":
    model, options = RidgeClassifier().fit(np.eye(3), [0, 1, 2]), ScanOptions()
    prepared = WithoutCuda(**vars(prepare(model, ed.Grid([(0, 1)] * 3, 4), None, None, options)[0]))
    tasks, done = map(Task, itertools.count()), []

    def take():
        return next(tasks) if len({node for _, node, *_ in done}) < 3 else None

    with Backend(ed.Cluster(sys.argv[1])) as backend:
        with backend.executor(labelling(prepared, options, 1)) as executor:
            description = executor.start()[0].description
            for result in executor.run(take):
                done.append(result)
        with backend.executor(labelling(BrokenCuda(**vars(prepared)), options, 1)) as executor:
            fallen_back = executor.start()[0].description
    assert next(tasks).number == len(done)
    print(json.dumps([description, done, fallen_back]))
