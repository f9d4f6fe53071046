"""Reads the PTX that LLVM writes for one kernel."""

import re
from dataclasses import dataclass, field

TYPES = {"pred", "f32", "f64", *(f"{kind}{bits}" for kind in "bus" for bits in (8, 16, 32, 64))}

_ENTRY = re.compile(r"\.entry (\w+)\((.*?)\)\s*\{(.*)\}", re.DOTALL)
# A label or a statement. Braces before either only open or close a scope.
_STATEMENT = re.compile(r"[\s{}]*(?:\$(\w+):|([^;]+);)")
_REGISTERS = re.compile(r"\.reg \.\w+ %?(\w+)(?:<(\d+)>)?")
_STACK = re.compile(r"\.local \.align \d+ \.b8 __local_depot\d+\[(\d+)\]")
_INSTRUCTION = re.compile(r"(?:@(\S+) )?([\w.]+)(.*)")
_OPERAND = re.compile(r"\{.*?\}|[^,\s]+")


@dataclass(frozen=True)
class Instruction:
    """For example, `@%p1 add.rn.f32 %r3, %r1, %r2` has the operation "add.rn" and the types ["f32"]."""

    text: str
    predicate: str | None
    operation: str
    types: list[str]
    operands: list[str]


@dataclass
class Kernel:
    name: str
    parameters: list[str]
    registers: dict[str, int] = field(default_factory=dict)  # how many there are of each name
    stack_bytes: int = 0
    body: list[Instruction | str] = field(default_factory=list)  # a string is a label


def parse(ptx: str) -> Kernel:
    ((name, parameters, body),) = _ENTRY.findall(re.sub(r"//.*", "", ptx))
    kernel = Kernel(name, [parameter.split()[-1] for parameter in parameters.split(",")])
    for label, statement in _STATEMENT.findall(body):
        text = " ".join(statement.split())
        if label:
            kernel.body.append(label)
        elif registers := _REGISTERS.fullmatch(text):
            kernel.registers[registers[1]] = int(registers[2] or 1)
        elif stack := _STACK.fullmatch(text):
            kernel.stack_bytes = int(stack[1])
        elif not text.startswith(".pragma"):
            kernel.body.append(_instruction(text))
    return kernel


def _instruction(text: str) -> Instruction:
    predicate, opcode, operands = _INSTRUCTION.fullmatch(text).groups()
    parts = opcode.split(".")
    operation = ".".join(part for part in parts if part not in TYPES)
    types = [part for part in parts if part in TYPES]
    return Instruction(text, predicate, operation, types, _OPERAND.findall(operands))
