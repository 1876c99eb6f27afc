"""The vector instruction sets of processors, as data. A new one is one more row."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

_NOTHING = "(?!)"


@dataclass(frozen=True, slots=True)
class InstructionSet:
    """The fields after `registers` are patterns, each matched against the start of a name."""

    name: str
    vector_bytes: int
    """The width of a register; zero without a vector unit."""
    registers: int
    architectures: str
    cpus: str = _NOTHING
    """The processors that have it, by LLVM's names."""
    triples: str = _NOTHING
    """The triples for which LLVM takes it for granted."""
    added_by: str = _NOTHING
    """The features that bring it, with all that they build on."""
    removed_by: str = _NOTHING
    """The features whose removal takes it away."""
    never_on: str = _NOTHING
    """The processors that lack it, whatever their triple says."""

    def is_in(self, architecture: str, triple: str, cpu: str, features: Iterable[str]) -> bool:
        """Whether a processor has it. `features` are like `+neon` and `-avx`, and the last wins."""
        if not re.match(self.architectures, architecture) or re.match(self.never_on, cpu):
            return False
        has_it = bool(re.match(self.cpus, cpu) or re.match(self.triples, triple))
        for feature in features:
            is_added = feature[0] == "+"
            if re.match(self.added_by if is_added else self.removed_by, feature[1:]):
                has_it = is_added
        return has_it


_AVX512_CPUS = (
    r"skylake.avx512|mic_avx512|kn[lm]|(cannon|cascade|cooper|ice|nova|rocket|tiger)lake"
    r"|\w+rapids|znver([4-9]|\d\d)|x86-64-v4"
)
_AVX_CPUS = (
    rf"{_AVX512_CPUS}|(sandy|ivy)bridge|(has|broad)well|\w+lake|\w+forest|gracemont|grandridge"
    r"|core_\w+_avx|bdver|btver2|znver|x86-64-v3"
)
_HELIUM_CPUS = "cortex-m(5[25]|85)"
_RVV_CPUS = {
    1024: "sifive-x390$",
    512: "sifive-x280$",
    256: "(spacemit-x60|spacemit-x100|tt-ascalon-d8)$",
    128: "(sifive-p[468]70|xiangshan-kunminghu)$",
}


def _rvv(bits: int) -> InstructionSet:
    """RISC-V's vectors are as wide as the processor likes, and `v` promises 128 bits."""
    added_by = "(v|zvl128b)$" if bits == 128 else f"zvl{bits}b"
    cpus = _RVV_CPUS.get(bits, _NOTHING)
    return InstructionSet(f"RVV-{bits}", bits // 8, 32, "riscv", cpus, _NOTHING, added_by, "v$")


INSTRUCTION_SETS = (
    InstructionSet(
        "AVX-512",
        64,
        32,
        "x86",
        cpus=_AVX512_CPUS,
        added_by="avx512|avx10",
        removed_by="(avx512f|avx2|fma|avx)$",
    ),
    InstructionSet("AVX", 32, 16, "x86", cpus=_AVX_CPUS, added_by="avx|fma", removed_by="avx$"),
    InstructionSet("SSE", 16, 16, "x86", cpus=".*"),
    # SVE's width is known only at run time, and TVM's schedules of a fixed width use NEON.
    InstructionSet("NEON", 16, 32, "aarch64$", cpus=".*", added_by="neon$", removed_by="neon$"),
    InstructionSet(
        "Helium", 16, 8, "arm$", cpus=_HELIUM_CPUS, added_by=r"mve(\.fp)?$", removed_by="mve$"
    ),
    # Cortex-M's instructions on the halves and bytes of a general register.
    InstructionSet(
        "DSP",
        4,
        12,
        "arm$",
        cpus=f"{_HELIUM_CPUS}|cortex-m(4|7|3[35])|cortex-r[4578]f?$",
        triples=".*v7em",
        added_by=r"mve(\.fp)?$",
    ),
    InstructionSet(
        "NEON",
        16,
        16,
        "arm$",
        cpus=".*cortex-",
        triples="(arm|thumb)v[789][al]?(-|$)",
        added_by="neon$",
        removed_by="neon$",
        never_on="cortex-m",
    ),
    *(_rvv(2**power) for power in range(16, 4, -1)),
    InstructionSet("HVX", 64, 32, "hexagon$", added_by="hvx-length64b$"),
    InstructionSet("HVX", 128, 32, "hexagon$", added_by="hvx"),
    InstructionSet("VSX", 16, 64, "(powerpc|ppc)64le$", cpus=".*"),
    InstructionSet("SIMD128", 16, 16, "wasm", added_by="simd128$"),
    InstructionSet("scalar", 0, 16, ".*", cpus=".*"),
)
"""A processor's vectors are those of the first row that it has."""
