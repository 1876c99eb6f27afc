"""The one description of a processor: the one that a target names, or one that is at hand.

What generated code may use is decided by the target, and not by the machine. Plain `llvm` gets
SSE2 on any x86 processor, and so does `-mcpu=native`, which TVM does not resolve.
"""

import re
from dataclasses import dataclass
from functools import cached_property, lru_cache

from tophub_server.core.targets.instruction_sets import INSTRUCTION_SETS, InstructionSet
from tophub_server.core.targets.parsing import Target, parse_target
from tophub_server.core.targets.tags import TAGS

_CPU_KINDS = ("llvm", "c", "hexagon", "stackvm")
_UNSTATED_CORES = 8
_LEAST_PARALLEL_WORK = 16_384
"""Below this many operations, waking the other threads costs more than they save."""

_ALIASES = {
    **dict.fromkeys(("generic", "native", "x86-64"), ""),
    "skx": "skylake-avx512",
    "core-avx2": "haswell",
    "core-avx-i": "ivybridge",
    "corei7-avx": "sandybridge",
    "corei7": "nehalem",
    "slm": "silvermont",
}
_ARCHITECTURE_OF_TRIPLE = {
    "aarch64": "aarch64|arm64",
    "arm": "arm|thumb",
    "x86_64": "x86_64|amd64",
    "x86": r"i\d86",
}
_ARCHITECTURE_OF_PROCESSOR = {
    "arm": r"cortex-[mr]|cortex-a([5789]|1[257]|32)$|arm\d|krait|star-mc",
    "aarch64": r"cortex-|neoverse|apple-|thunderx|carmel|kryo|exynos|a64fx|ampere|grace$|oryon|tsv",
    "riscv32": "sifive-e",
    "riscv64": "sifive-|spacemit-|xiangshan",
    "hexagon": "hexagon",
}
_SYSTEMS = {
    "android": "android",
    "macos": "macos|darwin",
    "ios": "-ios",
    "windows": "windows|mingw",
}
_BOARD_TRIPLES = {"vtacpu": "armv7a-linux-eabi"} | {
    board.model: board.options["mtriple"]
    for board in (parse_target(tag) for tag in TAGS if tag.startswith("arm/"))
}
"""The triple of each board, for a record that was tuned on it and so names only its `-model`."""


@dataclass(frozen=True)
class Processor:
    """The fields are what a target states or LLVM finds out. All the rest follows from them."""

    triple: str
    cpu: str | None = None
    """LLVM's name for the processor, if that is known."""
    features: tuple[str, ...] | None = None
    """Those that a target adds or removes, or all that one at hand has; None if unknown."""
    cores: int | None = None
    """The number of cores, or None if nothing states it."""
    name: str = ""
    """What messages call a processor that is at hand."""

    @cached_property
    def architecture(self) -> str:
        """The family of the triple, such as `x86_64`, `aarch64`, `arm` or `riscv64`."""
        return _first_match(_ARCHITECTURE_OF_TRIPLE, self.triple) or self.triple.partition("-")[0]

    @property
    def system(self) -> str:
        """The operating system, which is `linux` unless the triple names another."""
        named = (name for name, sign in _SYSTEMS.items() if re.search(sign, self.triple))
        return next(named, "linux")

    @cached_property
    def signed_features(self) -> list[str]:
        """The features as LLVM takes them, such as `+neon` and `-avx512f`, in order."""
        return [name if name[0] in "+-" else f"+{name}" for name in self.features or () if name]

    @cached_property
    def vectors(self) -> InstructionSet:
        """The best vector instructions that it has."""
        facts = self.architecture, self.triple, self.cpu or "", self.signed_features
        return next(each for each in INSTRUCTION_SETS if each.is_in(*facts))

    @property
    def cache_bytes(self) -> int:
        """What a kernel may expect to keep in a core's own cache. No target states its size."""
        return 256 * 1024

    @property
    def threads(self) -> int:
        """How many threads a schedule plans for."""
        return self.cores or _UNSTATED_CORES

    def lanes(self, dtype: object = "float32") -> int:
        """How many elements of a type one register holds; at least one."""
        bits = re.search(r"\d+", str(dtype))
        return max(1, self.vectors.vector_bytes * 8 // max(8, int(bits[0]) if bits else 8))

    def is_worth_threads(self, operations: int) -> bool:
        return self.threads > 1 and operations >= _LEAST_PARALLEL_WORK


@lru_cache(maxsize=1024)
def processor_of(target: Target) -> Processor | None:
    """The processor that a target's code is for, or None for a GPU or an accelerator."""
    if target.kind not in _CPU_KINDS:
        return None
    options = target.options
    named = options.get("mcpu", "").partition("+")[0]
    cpu = _ALIASES.get(named, named)
    features = tuple(name.strip() for name in options.get("mattr", "").split(","))
    triple = options.get("mtriple") or _BOARD_TRIPLES.get(target.model)
    triple = triple or _likely_architecture(target, cpu, features)
    return Processor(triple, cpu or None, features, _number(options.get("num-cores", "")))


def _likely_architecture(target: Target, cpu: str, features: tuple[str, ...]) -> str:
    if target.kind == "hexagon":
        return "hexagon"
    if cpu:
        return _first_match(_ARCHITECTURE_OF_PROCESSOR, cpu) or "x86_64"
    # TVM built for the machine that it ran on, and older releases do not write down which.
    if "riscv_cpu" in target.keys:
        return "riscv64"
    return "aarch64" if "arm_cpu" in target.keys or {"neon", "+neon"} & {*features} else "x86_64"


def _first_match(patterns: dict[str, str], text: str) -> str | None:
    return next((name for name, pattern in patterns.items() if re.match(pattern, text)), None)


def _number(text: str) -> int | None:
    return (int(text) or None) if text.isdecimal() and len(text) < 10 else None
