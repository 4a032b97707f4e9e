"""Reads a kernel's machine code, as `cuobjdump -sass` prints it, for what the interpreter cannot show."""

import re
from dataclasses import dataclass

LINE = re.compile(r"^\s*/\*([0-9a-f]{4,})\*/\s+(@!?\w+\s+)?([\w.]+)\s*([^;]*);", re.MULTILINE)
OLDEST = 64  # Counting stops here, so that a walk around a loop ends. No wait leaves more groups in flight.


@dataclass(frozen=True)
class Instruction:
    address: int
    conditional: bool
    opcode: str
    operands: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.address:04x} {self.opcode} {', '.join(self.operands)}"

    @property
    def name(self) -> str:
        return self.opcode.partition(".")[0]

    @property
    def written(self) -> set[int]:
        """The general registers that it writes."""
        if not self.operands or self.name in ("BAR", "NANOSLEEP", "RET", "WARPSYNC"):
            return set()
        after_predicate = self.name in ("ATOM", "ATOMG", "LOP3", "SHFL") and self.operands[0].startswith("P")
        if shape := re.search(r"GMMA\.64x(\d+)x", self.opcode):
            count = int(shape[1]) // 2
        elif re.search(r"\.128|^LDSM.*\.4|^[HI]MMA", self.opcode):
            count = 4
        elif re.search(r"\.64|\.WIDE|^LDSM.*\.2|^CS2R$|^D(ADD|MUL|FMA)|^[FI]2[FI]\.[FSU]64", self.opcode):
            count = 2
        else:
            count = 1
        return registers(self.operands[after_predicate], count)


def registers(operand: str, count: int) -> set[int]:
    first = re.fullmatch(r"R(\d+)(\.\w+)*", operand)
    return set(range(int(first[1]), int(first[1]) + count)) if first else set()


def parse(sass: str) -> list[Instruction]:
    return [
        Instruction(int(address, 16), bool(guard), opcode, tuple(re.findall(r"[^,\s]+", operands)))
        for address, guard, opcode, operands in LINE.findall(sass)
    ]


def successors(code: list[Instruction]) -> dict[Instruction, list[Instruction]]:
    """Where each instruction may go next. A call both enters its function and goes on."""
    at, graph = {instruction.address: instruction for instruction in code}, {}
    for index, instruction in enumerate(code):
        if instruction.name in ("BRX", "JMX", "JMP"):
            raise ValueError(f"Cannot follow {instruction}.")
        always = not instruction.conditional and len(instruction.operands) <= 1
        ends = (instruction.name in ("BRA", "EXIT") and always) or (
            instruction.name == "RET" and not instruction.conditional
        )
        graph[instruction] = [] if ends else code[index + 1 : index + 2]
        if instruction.name in ("BRA", "CALL"):
            graph[instruction].append(at[int(instruction.operands[-1], 16)])
    return graph


def wgmma_hazards(sass: str) -> list[str]:
    """Every write to a register that a running wgmma may still read, along any path through the code.

    A wgmma whose A operand is a register reads it and the next three until a wait retires its group. `gsb0` on a wgmma
    closes a group, and `WARPGROUP.DEPBAR.LE gsb0, n` retires all but the last n groups.
    """
    code = parse(sass)
    graph, hazards = successors(code), set()
    for wgmma in code:
        if not wgmma.name.endswith("GMMA") or not (held := registers(wgmma.operands[1], 4)):
            continue
        seen, pending = set(), [(wgmma, int("gsb0" in wgmma.operands))]  # with the groups closed, from its own on
        while pending:
            previous, closed = pending.pop()
            for step in graph[previous]:
                if (step, closed) in seen:
                    continue
                seen.add((step, closed))
                if step.written & held:
                    hazards.add(f"{step} overwrites the operand of {wgmma}")
                if step.opcode.startswith("WARPGROUP.DEPBAR"):
                    if step.conditional or closed <= int(step.operands[1], 16):
                        pending.append((step, closed))
                else:
                    pending.append((step, min(closed + ("gsb0" in step.operands and not step.conditional), OLDEST)))
    return sorted(hazards)


def prefetch_depth(sass: str) -> float:
    """How many iterations' tiles are on their way to shared memory whenever the main loop multiplies, at the least.

    `LDGSTS` starts a copy, `LDGDEPBAR` closes a group of them, and `DEPBAR.LE SB0, n` waits for all but the last n
    groups. Only 16-byte copies count, which leaves out page numbers.
    """
    code = parse(sass)
    loops = []
    for branch in (step for step in code if step.name == "BRA"):
        body = code[int(branch.operands[-1], 16) // 16 : branch.address // 16]  # An instruction is 16 bytes.
        if any(step.name.endswith("MMA") for step in body):
            # A plain jump back closes sm_80's loops. Elsewhere it only returns from code that was moved out of line.
            loops.append((not branch.conditional and len(branch.operands) == 1, len(body), body))
    *_, body = min(loops, key=lambda loop: loop[:2], default=([],))
    copies = [step for step in body if step.name == "LDGSTS" and ".128" in step.opcode]
    groups, in_flight = [0], []  # copies in each group, of which the last is still open
    for _ in range(8):  # to reach the steady state
        in_flight.clear()
        for step in body:
            if step.name == "LDGSTS":
                groups[-1] += step in copies
            elif step.name == "LDGDEPBAR":
                groups.append(0)
            elif step.name == "DEPBAR" and step.operands[0] == "SB0":
                del groups[: -1 - int(step.operands[1], 16)]
            elif step.name.endswith("MMA"):
                in_flight.append(sum(groups))
    return min(in_flight) / len(copies) if copies else 0.0
