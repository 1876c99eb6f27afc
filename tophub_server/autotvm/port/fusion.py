"""The blocks that Relax fuses around a convolution: padding before it, bias and ReLU after."""

from typing import Any

from tophub_server.compiler.analysis.blocks import Block
from tophub_server.core.functions.convolution import Recognised


class NotPortable(Exception):
    """This config cannot schedule this function. The message says why."""


def flatten(schedule: Any, found: Recognised) -> tuple[Any, Any | None]:
    """Inline all but the sum, its operands' stages and the block that writes the output.

    Returns the sum, and the output's block if that is another.
    """
    conv = found.conv
    root = schedule.get_sblock("root")
    block = schedule.get_sblock(found.block)
    extents = [int(schedule.get(loop).extent) for loop in schedule.get_loops(block)]
    if len(extents) != 2 * conv.rank + 3 or tuple(extents[2 : 2 + conv.rank]) != conv.output_size:
        raise NotPortable("the convolution's loops have been scheduled already")
    outputs = schedule.get_output_blocks(root)
    if len(outputs) != 1:
        raise NotPortable("the fused function has more than one output")
    output = Block.of(schedule, outputs[0]).name
    copies = (*found.data.copies, *found.kernel.copies)
    kept = {found.block, output, *(copy.stage.name for copy in copies)}
    for child in schedule.get_child_blocks(root):
        if Block.of(schedule, child).name not in kept:
            schedule.compute_inline(child)
    return block, None if output == found.block else outputs[0]
