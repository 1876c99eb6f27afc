"""A program as text, decoded from its bits."""

from collections.abc import Iterator

import numpy as np

from tophub_server.vta.isa import TOKENS, AluOp, MemoryType, Opcode, Unit, queues
from tophub_server.vta.lowering import VtaProgram

MAX_INSTRUCTIONS = 20_000


def listing(program: VtaProgram) -> str:
    return "\n".join([*_uops(program), "", *_instructions(program)])


def _uops(program: VtaProgram) -> Iterator[str]:
    yield f"{len(program.uops):,} micro-ops"
    for index, word in enumerate(program.uops.astype(np.uint64).tolist()):
        fields = program.isa.uop.decode(word)
        yield f"{index:6}  dst={fields['dst']} src={fields['src']} wgt={fields['wgt']}"


def _instructions(program: VtaProgram) -> Iterator[str]:
    stream, shown = program.stream, program.stream[:MAX_INSTRUCTIONS]
    yield f"{len(stream):,} instructions for VTA {program.isa.hardware.name}"
    for index, (words, queue) in enumerate(zip(shown.tolist(), queues(shown), strict=True)):
        fields = program.isa.decode(*words)
        tokens = " ".join(token for token in TOKENS if fields[token])
        line = f"{index:6}  {Unit(queue).name.lower():7}  {tokens:18}  {_operation(fields)}"
        yield line.rstrip()
    if len(stream) > MAX_INSTRUCTIONS:
        yield f"… and {len(stream) - MAX_INSTRUCTIONS:,} more"


def _operation(fields: dict[str, int]) -> str:
    opcode = Opcode(fields["opcode"])
    if opcode == Opcode.FINISH:
        return "FINISH"
    if opcode == Opcode.GEMM:
        operands = ("dst",) if fields["reset"] else ("dst", "src", "wgt")
        return f"{'RESET' if fields['reset'] else 'GEMM'} {_loops(fields, operands)}"
    if opcode == Opcode.ALU:
        immediate = f" {fields['imm']}" if fields["use_imm"] else ""
        return f"ALU {AluOp(fields['alu_op']).name}{immediate} {_loops(fields, ('dst', 'src'))}"
    return _transfer(opcode, fields) if fields["x_size"] else "NOP"


def _loops(fields: dict[str, int], operands: tuple[str, ...]) -> str:
    steps = " ".join(f"{x}+=({fields[f'{x}_out']},{fields[f'{x}_in']})" for x in operands)
    return "uops={uop_begin}:{uop_end} loops={iter_out}x{iter_in} ".format_map(fields) + steps


def _transfer(opcode: Opcode, fields: dict[str, int]) -> str:
    place = "sram={sram_base} dram={dram_base} size={y_size}x{x_size} stride={x_stride}"
    pads = [fields[name] for name in ("y_pad_0", "x_pad_0", "y_pad_1", "x_pad_1")]
    padding = f" pad={','.join(map(str, pads))}" if any(pads) else ""
    return f"{opcode.name} {MemoryType(fields['memory']).name} {place.format_map(fields)}{padding}"
