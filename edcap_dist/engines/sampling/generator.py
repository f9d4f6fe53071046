"""Random words in a kernel. Each block of draws has its own streams, which follow from a key and its number."""

from dataclasses import replace

import numpy as np
from llvmlite import ir

from edcap_dist.engines.codegen.program import SCALAR, CodegenConfig, Index, Integer, Program
from edcap_dist.engines.codegen.words import WORD_BITS, Words, WordsVariable
from edcap_dist.engines.devices.base import Device

# Draw i of a block comes from stream i % STREAMS. A CPU's task runs them all, and a GPU's runs one.
STREAMS = 16
_SEEDING_ROUNDS = 8


def new_key(rng: np.random.Generator) -> np.ndarray:
    return rng.bit_generator.random_raw(4).astype(np.int32)


def config_for(gpu: bool) -> CodegenConfig:
    return replace(SCALAR, gpu=gpu, bits=64, lanes=1 if gpu else STREAMS)


def tasks_for(device: Device, blocks: int) -> int:
    return blocks * STREAMS if device.name == "cuda" else blocks


def block_and_stream(program: Program, task: Integer) -> tuple[Integer, Index]:
    """The task's block of the launch, and its first stream."""
    return (task // STREAMS, task % STREAMS) if program.config.gpu else (task, 0)


class Generator:
    """xoshiro128+ in each lane, seeded by Chaskey's permutation. Only a word's upper bits are of full quality."""

    def __init__(self, program: Program, key: ir.Value, block: Integer, stream: Index) -> None:
        self._state = [WordsVariable(program) for _ in range(4)]
        place: list[Words | Index] = [Words.lane_numbers(program) + stream, block, block // 2**WORD_BITS, 0]
        self._set(*(Words.read(program, key, word) ^ number for word, number in enumerate(place)))
        with program.loop(_SEEDING_ROUNDS):
            a, b, c, d = (word.get() for word in self._state)
            a, c = a + b, c + d
            a, b, d = a.rotated(16), b.rotated(5) ^ a, d.rotated(8) ^ c
            a, c = a + d, c + b
            self._set(a, b.rotated(7) ^ c, c.rotated(16), d.rotated(13) ^ a)

    def words(self) -> Words:
        a, b, c, d = (word.get() for word in self._state)
        c, mixed = c ^ a, d ^ b
        self._set(a ^ mixed, b ^ c, c ^ b << 9, mixed.rotated(11))
        return a + d

    def _set(self, *words: Words) -> None:
        for variable, value in zip(self._state, words, strict=True):
            variable.set(value)
