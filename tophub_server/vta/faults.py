"""A fault: one rule of TVM's VTA stack that a config breaks."""

from dataclasses import dataclass
from typing import Literal

Effect = Literal["refused", "wrong"]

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
class Fault:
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
        what = (
            "refuses this" if self.effect == "refused" else "runs this, but can be silently wrong"
        )
        return f"TVM's VTA stack {what}: {self.message} ({self.rule})"
