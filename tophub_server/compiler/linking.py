"""Writes a library.

TVM hands the weights to LLVM as one constant, which takes four copies of them and most of a large
model's build. Here the assembler reads them from a file.
"""

from pathlib import Path
from typing import Any

import numpy as np
import tvm

from tophub_server.compiler.instructions import triple_of

_SYMBOL = "__tvm_ffi__library_bin"


def link(executable: Any, target: Any, library: Path) -> None:
    """`library` ends in `.so`, or in `.tar` for the objects as they are."""
    triple = triple_of(target.host or target)

    def weights_object(module: Any, _is_system: bool, _prefix: str, folder: str) -> str:
        data, code, result = (Path(folder, f"weights.{kind}") for kind in ("bin", "ll", "o"))
        np.from_dlpack(tvm.get_global_func("runtime.ModulePackImportsToTensor")(module)).tofile(
            data
        )
        # On x86-64, a large section stands apart, so that code reaches its own data past 2 GiB.
        section = '.lrodata,"al"' if triple.startswith("x86_64") else ".rodata"
        path = "".join(f"\\{byte:03o}" for byte in bytes(data))
        lines = (
            f".section {section}",
            ".balign 64",
            f".globl {_SYMBOL}",
            f'{_SYMBOL}: .incbin "{path}"',
        )
        escaped = (line.replace("\\", "\\\\").replace('"', "\\22") for line in lines)
        code.write_text(
            f'target triple = "{triple}"\n' + "".join(f'module asm "{e}"\n' for e in escaped)
        )
        tvm.runtime.load_module(str(code)).write_to_file(str(result))
        data.unlink()
        return str(result)

    is_elf = "linux" in triple and triple.startswith(("x86_64", "aarch64"))
    executable.mod.export_library(str(library), fpack_imports=weights_object if is_elf else None)
