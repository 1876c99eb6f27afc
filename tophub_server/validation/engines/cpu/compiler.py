"""Compiling a kernel with TVM's LLVM, for this machine or another."""

import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import tvm
from tvm import te

from tophub_server.autotvm.cpu.rendering import Rendering
from tophub_server.core.targets import Target
from tophub_server.execution.protocol import summary
from tophub_server.validation.devices import LlvmOptions, own_options
from tophub_server.validation.failures import RecordFailed


def llvm_target(options: LlvmOptions) -> Any:
    values = {name: value.split(",") if name == "mattr" else value for name, value in options}
    return tvm.target.Target({"kind": "llvm", "keys": ["cpu"], **values})


def build(function: Any, options: LlvmOptions) -> Any:
    # We make the arguments ourselves, so the code that checks them would only cost time to build.
    with tvm.transform.PassContext(config={"tirx.disable_assert": True}):
        return tvm.tirx.build(function, llvm_target(options))


def object_code(module: Any) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.o")
        module.write_to_file(str(path))
        return path.read_bytes()


def cross_compile(kernel: Rendering, target: Target) -> str:
    """Generate machine code for the record's own target, and say so in a clause."""
    options = own_options(target)
    name = " ".join(value for _, value in options)
    if not options:
        return "its target names no triple to compile for"
    if not is_known(options):
        return f"not compiled for {name}, which this LLVM does not know"
    try:
        object_code(build(kernel.function, options))
    except RuntimeError as error:
        reason = f"it does not compile for {name}: {summary(error)}"
        raise RecordFailed("build_failed", "compiled", reason) from None
    return f"also compiled for {name}"


@cache
def is_known(options: LlvmOptions) -> bool:
    """Whether the simplest of functions compiles, so that another's failure is its own."""
    named = dict(options)
    triple = named.get("mtriple") or tvm.target.codegen.llvm_get_system_triple()
    try:
        # TVM would put `generic` in the place of a processor that it does not know.
        if "mcpu" in named and not tvm.target.codegen.llvm_is_valid_cpu(named["mcpu"], triple):
            return False
        object_code(build(te.create_prim_func([te.compute((1,), lambda i: i)]), options))
    except (RuntimeError, ValueError):
        return False
    return True
