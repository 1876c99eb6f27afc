"""A fault: one rule of TVM's VTA stack that a config breaks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Effect = Literal["refused", "wrong"]

_EFFECTS = {"refused": "refuses this", "wrong": "runs this, but can be silently wrong"}
# Another build of the hardware could lift these.
_HARDWARE_RULES = frozenset(
    {
        "block_shape",
        "operand_types",
        "overflow_acc",
        "overflow_inp",
        "overflow_wgt",
        "overflow_uop",
        "uop_eviction",
    }
)


@dataclass(frozen=True, slots=True)
class Violation:
    rule: str
    message: str
    """The cause in plain words, with the numbers."""
    effect: Effect = "refused"
    """`refused`: the stack stops with an error, when it compiles or when it first runs the kernel.
    `wrong`: it runs without complaint, and its output cannot be trusted."""

    @property
    def depends_on_hardware(self) -> bool:
        return self.rule in _HARDWARE_RULES

    def __str__(self) -> str:
        return explain([self])


def explain(faults: Sequence[Violation]) -> str:
    """One sentence about one or more faults of the same effect."""
    causes = "; ".join(f"{fault.message} ({fault.rule})" for fault in faults)
    return f"TVM's VTA stack {_EFFECTS[faults[0].effect]}: {causes}"
