"""Writes the labels of many small boxes into those of the box that holds them."""

import math
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir

from edcap_dist.core.box import Box
from edcap_dist.engines.codegen.program import I32, I64, SCALAR, Integer, Program
from edcap_dist.engines.devices.base import Device, Launch


def paint(
    device: Device, labels: Any, parent: Box, boxes: Any, sources: Any = None, columns: int = 0
) -> None:
    """A box's cells take a row of `columns` sources each or, without sources, the label in the box's last field."""
    strides = strides_of(parent)
    launch = _kernel(device, len(strides), labels.itemsize, sources is not None)
    given = labels, 0 if sources is None else sources, boxes, device.upload(strides)
    launch([*given, int(strides @ parent.start), columns, boxes.shape[1]])


def strides_of(parent: Box) -> np.ndarray:
    return np.array([math.prod(parent.shape[axis + 1 :]) for axis in range(len(parent.shape))], np.int64)


@cache
def _kernel(device: Device, axes: int, label_bytes: int, copying: bool) -> Launch:
    return device.compile(build(device.name == "cuda", axes, label_bytes, copying).module)


def build(gpu: bool, axes: int, label_bytes: int, copying: bool) -> Program:
    label = ir.IntType(8 * label_bytes)
    scalar = replace(SCALAR, gpu=gpu)
    with Program.kernel("paint", scalar, (label, label, I32, I64), 3) as (program, arguments, box):
        (labels, sources, boxes, strides, origin, columns, count), builder = arguments, program.builder
        fields = [program.integer(boxes, count * row + box) for row in range(2 * axes + 1)]
        steps = [program.integer(strides, axis) for axis in range(axes)]
        source, own = program.variable(box * columns), fields[-1].variable

        def fill(axis: int, place: Integer) -> None:
            if axis < axes:
                with program.loop(fields[axes + axis]) as index:
                    fill(axis + 1, place + (fields[axis] + index) * steps[axis])
                return
            value = program.load(sources, source.get()) if copying else builder.trunc(own, label)
            program.store(value, labels, place)
            source.add(1)

        fill(0, origin * -1)
    return program
