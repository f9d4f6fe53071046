"""Writes a kernel as the C function that runtime.c calls for each thread."""

import re

from tests.emulator import rules
from tests.emulator.parser import Instruction, Kernel

_SPECIAL_REGISTERS = {"%ctaid.x": "block", "%ntid.x": "block_size", "%tid.x": "thread"}
_REGISTER = re.compile(r"%?([A-Za-z]+)(\d*)")
_ACCESS = re.compile(r"(ld|st)(\.global|\.global\.nc|\.local)?(\.v2|\.v4)?")


class UnknownInstruction(BaseException):
    """Not an `Exception`, so that no fallback in the package can hide it."""


def translate(kernel: Kernel) -> str:
    lines = [
        f"Register {name}[{count}]; spoil({name}, sizeof {name});" for name, count in kernel.registers.items()
    ]
    lines += [f"u64 {name} = arguments[{position}];" for position, name in enumerate(kernel.parameters)]
    for position, each in enumerate(kernel.body):
        if isinstance(each, str):
            lines.append(f"{each}:;")
        else:
            condition = f"if ({_read(each.predicate, 'pred')}) " if each.predicate else ""
            # The line number is how a fault names its instruction.
            lines.append(f"#line {position + 1}\n{condition}{{ {_statement(each)} }}")
    return "\n".join(["KERNEL {", *lines, "}"])


def _statement(instruction: Instruction) -> str:
    operation, types, operands = instruction.operation, instruction.types, instruction.operands
    match operation, types:
        case "ret", []:
            return "return;"
        case "bra" | "bra.uni", []:
            return f"goto {operands[0].removeprefix('$')};"
        case "ld.param", [kind]:
            return _write(operands[0], kind, operands[1].strip("[]"))
        case "atom.global.add", ["u64"]:
            # Threads run one at a time, so this is atomic.
            add = f"u64 *at = {_address(operands[1], 8)}, before = *at; *at += {_read(operands[2], 'u64')};"
            return add + _write(operands[0], "u64", "before")
        case "mov", [kind] if "{" in instruction.text:
            return _repack(kind, *map(_elements, operands))
        case _, [kind] if _ACCESS.fullmatch(operation):
            return _load(kind, *operands) if operation.startswith("ld") else _store(kind, *operands)
        case _, [kind] if rule := (rules.FLOAT if _is_float(kind) else rules.INTEGER).get(operation):
            return _compute(rule, kind, *operands)
        case _, [result, source] if rule := rules.CONVERSION.get(operation):
            return _convert(rule, result, source, *operands)
    raise UnknownInstruction(f"The emulator has no rule for `{instruction.text}`.")


def _compute(rule: rules.Rule, kind: str, destination: str, *operands: str) -> str:
    bits = _bits(kind)
    named = {None: kind, "wide": f"{kind[0]}{2 * bits}"}
    values = (
        _read(operand, named.get(each, each)) for operand, each in zip(operands, rule.operands, strict=False)
    )
    expression = rule.expression.format(*values, type=kind, bits=bits, f="f" * (kind == "f32"))
    return _write(destination, named.get(rule.result, rule.result), expression)


def _convert(rule: rules.Rule, result: str, source: str, destination: str, operand: str) -> str:
    value = rule.expression.format(_read(operand, source))
    if _is_float(source) and not _is_float(result):
        value = f"saturated({value}, {_bits(source)}, {_bits(result)}, {int(result[0] == 's')})"
    return _write(destination, result, value)


def _load(kind: str, destination: str, address: str) -> str:
    registers = _elements(destination)
    loads = (_write(register, kind, f"at[{index}]") for index, register in enumerate(registers))
    return f"{kind} *at = {_address(address, len(registers) * _bits(kind) // 8)};" + "".join(loads)


def _store(kind: str, address: str, source: str) -> str:
    values = _elements(source)
    stores = (f"at[{index}] = {_read(value, kind)};" for index, value in enumerate(values))
    return f"{kind} *at = {_address(address, len(values) * _bits(kind) // 8)};" + "".join(stores)


def _repack(kind: str, destinations: list[str], sources: list[str]) -> str:
    """Joins the sources, lowest bits first, and divides the bits among the destinations."""
    given, taken = _bits(kind) // len(sources), _bits(kind) // len(destinations)
    joined = " | ".join(f"(u64){_read(each, f'b{given}')} << {given * n}" for n, each in enumerate(sources))
    parts = (_write(each, f"b{taken}", f"whole >> {taken * n}") for n, each in enumerate(destinations))
    return f"u64 whole = {joined};" + "".join(parts)


def _address(operand: str, size: int) -> str:
    base, _, offset = operand.strip("[]").partition("+")
    return f"checked({_read(base, 'u64')} + {offset or 0}, {size}, __LINE__)"


def _read(operand: str, kind: str) -> str:
    if operand in _SPECIAL_REGISTERS:
        return _SPECIAL_REGISTERS[operand]
    if operand.startswith("__local_depot"):
        return "STACK_START"
    if operand.startswith("!"):
        return f"!{_read(operand[1:], kind)}"
    if operand.startswith(("0f", "0d")):
        return f"(Register){{0x{operand[2:]}}}.{kind}"
    if _REGISTER.fullmatch(operand):
        return f"{_register(operand)}.{kind}"
    return f"(({kind}){operand.removesuffix('U')}ull)"


def _write(register: str, kind: str, value: str) -> str:
    if register == "_":
        return ""
    if kind == "pred":
        return f"{_register(register)}.pred = ({value}) & 1;"
    # An integer fills a register that is wider than its type, with its sign if it has one.
    return f"{_register(register)}.{kind if _is_float(kind) else 'u64'} = ({kind})({value});"


def _register(operand: str) -> str:
    name, number = _REGISTER.fullmatch(operand).groups()
    return f"{name}[{number or 0}]"


def _elements(operand: str) -> list[str]:
    return operand.strip("{ }").split(", ")


def _is_float(kind: str) -> bool:
    return kind.startswith("f")


def _bits(kind: str) -> int:
    return 1 if kind == "pred" else int(kind[1:])
