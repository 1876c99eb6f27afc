"""One build of the accelerator: its block size, integer widths and buffers."""

import json
import re
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

from tophub_server.core.errors import BadInput

UOP_BYTES = 4
# A load or store addresses its buffer with 16 bits.
MAX_DEPTH = 1 << 16

_MODEL = re.compile(
    r"(?:.*_)?(\d{1,4})x(\d{1,4})_i(\d\d?)w(\d\d?)a(\d\d?)_(\d\d?)_(\d\d?)_(\d\d?)_(\d\d?)(?:_.*)?",
    re.ASCII,
)
# In the order of the fields of `VtaHardware`. Each is a base-2 logarithm.
_CONFIG_KEYS = (
    "LOG_BATCH",
    "LOG_BLOCK",
    "LOG_INP_WIDTH",
    "LOG_WGT_WIDTH",
    "LOG_ACC_WIDTH",
    "LOG_UOP_BUFF_SIZE",
    "LOG_INP_BUFF_SIZE",
    "LOG_WGT_BUFF_SIZE",
    "LOG_ACC_BUFF_SIZE",
)


@dataclass(frozen=True)
class VtaHardware:
    """One GEMM step multiplies a `batch` × `block` input by a `block` × `block` weight.

    Buffers and DRAM are addressed in *entries*, which are one such operand each. A buffer's
    *depth* is the number of entries that it holds. Outputs are as wide as inputs.
    """

    batch: int
    block: int
    inp_bits: int
    wgt_bits: int
    acc_bits: int
    uop_bytes: int
    inp_bytes: int
    wgt_bytes: int
    acc_bytes: int
    assumed: bool = False
    """Nothing described the hardware, so this is TVM's default build."""

    def __post_init__(self) -> None:
        sizes = (self.batch, self.block, self.inp_bits, self.wgt_bits, self.acc_bits)
        if any(size < 1 or size & (size - 1) for size in sizes):
            raise BadInput("VTA's batch, block and integer widths must be powers of two")
        if min(self.inp_entry_bytes, self.wgt_entry_bytes, self.acc_entry_bytes) < 1:
            raise BadInput("a VTA buffer entry must take at least one byte")
        depths = {
            "micro-op": self.uop_depth,
            "input": self.inp_depth,
            "weight": self.wgt_depth,
            "accumulator": self.acc_depth,
        }
        for buffer, depth in depths.items():
            if not 1 <= depth <= MAX_DEPTH:
                raise BadInput(
                    f"VTA's {buffer} buffer must hold 1 to {MAX_DEPTH:,} entries, not {depth:,}"
                )

    @cached_property
    def inp_entry_bytes(self) -> int:
        return self.batch * self.block * self.inp_bits // 8

    @cached_property
    def wgt_entry_bytes(self) -> int:
        return self.block * self.block * self.wgt_bits // 8

    @cached_property
    def acc_entry_bytes(self) -> int:
        return self.batch * self.block * self.acc_bits // 8

    @cached_property
    def uop_depth(self) -> int:
        return self.uop_bytes // UOP_BYTES

    @cached_property
    def inp_depth(self) -> int:
        return self.inp_bytes // self.inp_entry_bytes

    @cached_property
    def wgt_depth(self) -> int:
        return self.wgt_bytes // self.wgt_entry_bytes

    @cached_property
    def acc_depth(self) -> int:
        return self.acc_bytes // self.acc_entry_bytes

    @property
    def name(self) -> str:
        """The configuration's name, as TVM spells it in a target's `-model` after the board."""
        buffers = (self.uop_bytes, self.inp_bytes, self.wgt_bytes, self.acc_bytes)
        logs = "_".join(str(log2(size)) for size in buffers)
        return f"{self.batch}x{self.block}_i{self.inp_bits}w{self.wgt_bits}a{self.acc_bits}_{logs}"


DEFAULT = VtaHardware(1, 16, 8, 8, 32, 1 << 15, 1 << 15, 1 << 18, 1 << 17)


def log2(power_of_two: int) -> int:
    return power_of_two.bit_length() - 1


@lru_cache(maxsize=256)
def from_model(model: str) -> VtaHardware:
    """Read a `-model` such as `pynq_1x16_i8w8a32_15_15_18_17`. The board changes nothing.

    One that describes no hardware, as `sim` and `ultra96` in the oldest logs, gives TVM's
    default build, marked as assumed.
    """
    if match := _MODEL.fullmatch(model):
        batch, block, inp, wgt, acc, uop_log, inp_log, wgt_log, acc_log = map(int, match.groups())
        try:
            return VtaHardware(
                batch, block, inp, wgt, acc, 1 << uop_log, 1 << inp_log, 1 << wgt_log, 1 << acc_log
            )
        except BadInput:
            pass
    return replace(DEFAULT, assumed=True)


def from_config(text: str) -> VtaHardware:
    """Read the text of a `vta_config.json`."""
    try:
        document = json.loads(text.removeprefix("\ufeff"))
    except (ValueError, RecursionError) as error:
        raise BadInput(f"the VTA config is not JSON: {error}") from None
    if not isinstance(document, dict):
        raise BadInput("the VTA config must be a JSON object")
    batch, block, inp, wgt, acc, uop_bytes, inp_bytes, wgt_bytes, acc_bytes = (
        _power_of_two(document, key) for key in _CONFIG_KEYS
    )
    return VtaHardware(batch, block, inp, wgt, acc, uop_bytes, inp_bytes, wgt_bytes, acc_bytes)


def _power_of_two(document: dict[str, Any], key: str) -> int:
    if key not in document:
        raise BadInput(f"the VTA config has no {key}")
    exponent = document[key]
    if type(exponent) is not int or not 0 <= exponent <= 32:
        raise BadInput(f"{key} in the VTA config must be a whole number from 0 to 32")
    return 1 << exponent
