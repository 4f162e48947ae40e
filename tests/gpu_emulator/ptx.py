"""Parses the PTX of one kernel whose calls have all been inlined."""

import re
from dataclasses import dataclass

_TYPE = re.compile(r"[subf]\d+|pred")
_VARIABLE = re.compile(r"\.(shared|local)\s+\.align\s+(\d+)\s+\.[a-z](\d+)\s+([\w$]+)\[(\d+)\]")
_STATEMENT = re.compile(r"(?:@(?P<guard>!?%\w+)\s+)?(?P<name>[\w.]+)\s*(?P<operands>.*)", re.S)
_OPERAND = re.compile(r"\{[^}]*\}|[^,\s][^,]*")


@dataclass
class Instruction:
    text: str
    guard: str | None
    opcode: str
    modifiers: list[str]
    types: list[str]
    operands: list[str]


@dataclass
class Label:
    name: str


@dataclass
class Program:
    entry: str
    parameters: list[str]
    offsets: dict[str, int]  # of each variable, in its own space
    sizes: dict[str, int]  # of the shared and the local space
    body: list[Instruction | Label]


def _instruction(text):
    parts = _STATEMENT.fullmatch(text)
    opcode, *suffixes = parts["name"].split(".")
    types = [suffix for suffix in suffixes if _TYPE.fullmatch(suffix)]
    modifiers = [suffix for suffix in suffixes if suffix not in types]
    operands = [operand.strip() for operand in _OPERAND.findall(parts["operands"])]
    return Instruction(text, parts["guard"], opcode, modifiers, types, operands)


def _statements(body):
    body = re.sub(r"^\s*[{}]\s*$", "", body, flags=re.M)  # scopes
    for statement in re.sub(r"^([\w$]+):", r"\1:;", body, flags=re.M).split(";"):
        statement = statement.strip()
        if statement.endswith(":"):
            yield Label(statement[:-1])
        elif statement and not statement.startswith("."):
            yield _instruction(statement)


def parse(text):
    text = re.sub(r"//.*", "", text.rstrip("\0"))
    entry, header, body = re.search(r"\.entry\s+([\w$]+)(.*?)\{(.*)\}", text, re.S).groups()
    offsets, sizes = {}, {"shared": 0, "local": 0}
    for space, alignment, bits, name, count in _VARIABLE.findall(text):
        offsets[name] = -(-sizes[space] // int(alignment)) * int(alignment)
        sizes[space] = offsets[name] + int(count) * int(bits) // 8
    parameters = re.findall(r"\.param\s+\.[usbf]64\s+([\w$]+)", header)
    if len(parameters) != header.count(".param"):
        raise NotImplementedError("a parameter that is not of eight bytes")
    return Program(entry, parameters, offsets, sizes, list(_statements(body)))
