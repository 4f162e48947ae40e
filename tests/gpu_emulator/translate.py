"""Translates PTX into a C++ function that runs one thread until it next has to pause.

Anything that is not modelled raises NotImplementedError.
"""

import re

from tests.gpu_emulator.ptx import Label

_MODIFIERS = {
    *("global", "shared", "local", "param", "to", "volatile", "nc", "v2", "v4"),
    *("lo", "hi", "wide", "rn", "rzi", "uni", "sync", "bfly", "add", "max", "or", "cas", "exch"),
}
_ORDERED = {"eq": "==", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_UNORDERED = {"neu": "==", "geu": "<", "gtu": "<=", "leu": ">", "ltu": ">="}  # negations
_COMPARISONS = {*_ORDERED, *_UNORDERED, "ne", "nan", "num"}
_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_FUNCTIONS = {"abs", "min", "max", "rem", "div", "sqrt", "rcp", "fma"}  # ptx_* in runtime.h
_SPECIAL_REGISTERS = {
    "%tid.x": "t->index",
    "%ntid.x": "launch->threads",
    "%ctaid.x": "t->block",
    "%nctaid.x": "launch->blocks",
}


def _c_type(kind):
    return _unsigned(kind) if kind[0] in "bp" else kind


def _unsigned(kind):
    return "bool" if kind == "pred" else f"u{kind[1:]}"


def _bytes(kind):
    return int(kind[1:]) // 8


def _vector(operand):
    return re.findall(r"[^{},\s]+", operand)


def _is_fusable(instruction):
    """ptxas may fuse a product and a sum that do not name their rounding."""
    return instruction.types[0][0] == "f" and "rn" not in instruction.modifiers


class Translator:
    def __init__(self, program):
        self.program, self.registers, self.pauses = program, {}, 0
        self.loose_products = {
            statement.operands[0]
            for statement in program.body
            if getattr(statement, "opcode", None) == "mul" and _is_fusable(statement)
        }

    def source(self):
        lines = [self.statement(statement) for statement in self.program.body]
        resumes = [f"case {n}: goto resume_{n};" for n in range(1, self.pauses + 1)]
        sizes = self.program.sizes
        return "\n".join(
            [
                '#include "runtime.h"',
                "static State step(Launch* launch, Thread* t) {",
                "u64* __restrict r = t->registers; char* p;",
                f"switch (t->resume) {{ {' '.join(resumes)} }}",
                *lines,
                "return EXITED; }",
                'extern "C" const Program program = '
                f"{{step, {len(self.registers)}, {sizes['shared']}, {sizes['local']}}};",
            ]
        )

    def statement(self, statement):
        if isinstance(statement, Label):
            return f"{statement.name}:;"
        opcode = statement.opcode
        default = self.arithmetic if opcode in {*_INFIX, *_FUNCTIONS} else None
        handler = getattr(self, f"do_{opcode}", default)
        if handler is None or set(statement.modifiers) - _MODIFIERS - _COMPARISONS:
            raise NotImplementedError(statement.text)
        code = handler(statement)
        return f"if ({self.bits(statement.guard)}) {{ {code} }}" if statement.guard else code

    # Operands

    def register(self, name):
        return f"r[{self.registers.setdefault(name, len(self.registers))}]"

    def bits(self, operand):
        if operand.startswith("!"):
            return f"!{self.bits(operand[1:])}"
        if operand in _SPECIAL_REGISTERS:
            return _SPECIAL_REGISTERS[operand]
        if operand in self.program.offsets:
            return f"{self.program.offsets[operand]}ull"
        if re.match(r"0[dDfF]", operand):
            return f"0x{operand[2:]}ull"
        if re.match(r"-?\d", operand):
            return f"{int(operand.rstrip('U'), 0) % 2**64}ull"
        if not re.fullmatch(r"%(p|rs|r|rd|f|fd)\d+|%SPL?", operand):
            raise NotImplementedError(f"the operand {operand}")
        return self.register(operand)

    def value(self, operand, kind):
        return f"as<{_c_type(kind)}>({self.bits(operand)})"

    def sources(self, instruction):
        return [self.value(operand, instruction.types[-1]) for operand in instruction.operands[1:]]

    def assign(self, operand, kind, expression):
        """A signed value fills the register, as it does when a narrow one is loaded."""
        return f"{self.register(operand)} = bits_of(({_c_type(kind)})({expression}));"

    def result(self, instruction, expression):
        return self.assign(instruction.operands[0], instruction.types[0], expression)

    def pause(self, state, condition="true"):
        self.pauses += 1
        leave = f"t->resume = {self.pauses}; return {state};"
        return f"if ({condition}) {{ {leave} }} resume_{self.pauses}:;"

    # Arithmetic

    def arithmetic(self, instruction):
        opcode, values = instruction.opcode, self.sources(instruction)
        if opcode in _FUNCTIONS:
            return self.result(instruction, f"ptx_{opcode}({', '.join(values)})")
        if opcode in ("add", "sub") and _is_fusable(instruction):
            signs = ["", "-" if opcode == "sub" else ""]
            for side, operand in enumerate(instruction.operands[1:]):
                if operand in self.loose_products:
                    kind, other = instruction.types[0], signs[1 - side] + values[1 - side]
                    x, y = (f"as<{kind}>({self.register(operand + name)})" for name in "xy")
                    return self.result(instruction, f"ptx_fma({signs[side]}{x}, {y}, {other})")
        return self.result(instruction, _INFIX[opcode].join(values))

    def do_mul(self, instruction):
        (kind,), (out, *factors) = instruction.types, instruction.operands
        if kind[0] == "f":
            remembered = [
                f"{self.register(out + name)} = {self.bits(factor)};"
                for name, factor in zip("xy", factors, strict=True)
                if out in self.loose_products
            ]
            return " ".join([*remembered, self.arithmetic(instruction)])
        double = f"{kind[0]}{2 * int(kind[1:])}"
        x, y = (self.value(factor, kind) for factor in factors[:2])
        product = f"({double}){x} * {y}"
        if "hi" in instruction.modifiers:
            product = f"({product} >> {kind[1:]})"
        made = double if "wide" in instruction.modifiers else kind
        added = [self.value(term, made) for term in factors[2:]]
        return self.assign(out, made, " + ".join([product, *added]))

    do_mad = do_mul

    def do_neg(self, instruction):
        return self.result(instruction, f"-{self.sources(instruction)[0]}")

    def do_not(self, instruction):
        operator = "!" if instruction.types == ["pred"] else "~"
        return self.result(instruction, operator + self.sources(instruction)[0])

    def do_shl(self, instruction):
        _, x, count = instruction.operands
        arguments = f"{self.value(x, instruction.types[0])}, {self.value(count, 'u32')}"
        return self.result(instruction, f"ptx_{instruction.opcode}({arguments})")

    do_shr = do_shl

    def do_bfi(self, instruction):
        return self.result(instruction, f"ptx_bfi({', '.join(self.sources(instruction))})")

    def do_setp(self, instruction):
        (test,), (x, y) = instruction.modifiers, self.sources(instruction)
        if test in _ORDERED:
            condition = f"{x} {_ORDERED[test]} {y}"
        elif test in _UNORDERED:
            condition = f"!({x} {_UNORDERED[test]} {y})"
        elif test == "ne":
            condition = f"{x} < {y} || {x} > {y}"
        else:
            condition = f"({x} != {x} || {y} != {y}) == {int(test == 'nan')}"
        return self.assign(instruction.operands[0], "pred", condition)

    def do_selp(self, instruction):
        out, first, second, choice = map(self.bits, instruction.operands)
        return f"{out} = {choice} ? {first} : {second};"

    def do_mov(self, instruction):
        (out, source), kind = instruction.operands, instruction.types[0].replace("f", "b")
        if out.startswith("{") or source.startswith("{"):
            raise NotImplementedError(instruction.text)
        return self.assign(out, kind, self.bits(source))

    def do_cvt(self, instruction):
        (made, given), (x,) = instruction.types, self.sources(instruction)
        if given[0] == "f" and made[0] != "f":
            if (made, instruction.modifiers) != ("s64", ["rzi"]):
                raise NotImplementedError(instruction.text)
            x = f"truncate({x})"
        return self.result(instruction, x)

    # Memory. A thread may lose its turn before any access that another could see.

    def access(self, instruction, operand, size, counter):
        spaces = {"global", "shared", "local"} & set(instruction.modifiers)
        if not spaces:
            raise NotImplementedError(f"generic addressing in {instruction.text}")
        (space,), (base, _, offset) = spaces, operand.strip("[]").partition("+")
        turn = "" if space == "local" else self.pause("READY", "--t->turn < 0")
        address = f"{self.bits(base)} + ({offset or 0})"
        count = f"launch->{counter} += {size};" if space == "global" else ""
        return f"{turn} p = in_{space}(launch, t, {address}, {size}); if (!p) return FAULT; {count}"

    def do_ld(self, instruction):
        (kind,), (outs, source) = instruction.types, instruction.operands
        if "param" in instruction.modifiers:
            number = self.program.parameters.index(source.strip("[]"))
            return self.assign(outs, kind, f"as<{_c_type(kind)}>(launch->parameters[{number}])")
        outs, stored = _vector(outs), kind if kind[0] == "s" else _unsigned(kind)
        loads = [self.assign(out, stored, f"(({stored}*)p)[{i}]") for i, out in enumerate(outs)]
        found = self.access(instruction, source, len(outs) * _bytes(kind), "bytes_read")
        return " ".join([found, *loads])

    def do_st(self, instruction):
        (kind,), (target, values) = instruction.types, instruction.operands
        values = _vector(values)
        stores = [f"(({_unsigned(kind)}*)p)[{i}] = {self.bits(x)};" for i, x in enumerate(values)]
        found = self.access(instruction, target, len(values) * _bytes(kind), "bytes_written")
        return " ".join([found, *stores])

    def _atomic(self, instruction, target, operands):
        (kind,) = instruction.types
        arguments = ", ".join(self.value(operand, kind) for operand in operands)
        update = f"atomic_{instruction.modifiers[-1]}(launch, ({_c_type(kind)}*)p, {arguments})"
        return self.access(instruction, target, _bytes(kind), "atomic_bytes"), update

    def do_atom(self, instruction):
        out, target, *operands = instruction.operands
        found, update = self._atomic(instruction, target, operands)
        return f"{found} {self.assign(out, instruction.types[0], update)}"

    def do_red(self, instruction):
        return "{} {};".format(
            *self._atomic(instruction, instruction.operands[0], instruction.operands[1:])
        )

    # Control

    def do_bra(self, instruction):
        return f"goto {instruction.operands[0]};"

    def do_ret(self, instruction):
        return "return EXITED;"

    def do_bar(self, instruction):
        if instruction.operands != ["0"]:
            raise NotImplementedError(instruction.text)
        return self.pause("AT_BARRIER")

    def do_shfl(self, instruction):
        """Only a butterfly over a whole warp is modelled; the runtime checks that."""
        outs, word, distance, clamp, mask = instruction.operands
        fields = ", ".join(self.value(x, "u32") for x in (word, distance, clamp, mask))
        offer = f"t->shuffle = {{{fields}}};"
        taken = self.assign(outs.partition("|")[0], "u32", "t->received")
        return f"{offer} {self.pause('AT_SHUFFLE')} {taken}"
