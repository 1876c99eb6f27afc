"""Compiles CUDA source with NVRTC, which needs neither a GPU nor a CUDA installation."""

import re
from dataclasses import dataclass
from functools import cache
from typing import Any

_KERNELS_BEGIN = 'extern "C" __global__'
# TVM's preamble includes headers that NVRTC's wheel lacks. This is what its kernels use of them.
_PREAMBLE = """\
typedef signed char int8_t;
typedef unsigned char uint8_t, uchar;
typedef short int16_t;
typedef unsigned short uint16_t, ushort;
typedef int int32_t;
typedef unsigned int uint32_t, uint;
typedef long long int64_t;
typedef unsigned long long uint64_t;
"""
_USAGE = re.compile(
    r"Compiling entry function '(?P<name>\w+)'.*?(?P<spilled>\d+) bytes spill stores"
    r".*?Used (?P<registers>\d+) registers",
    re.DOTALL,
)


class Unavailable(Exception):
    """The compiler, or a part of it, is not installed."""


class CompileError(Exception):
    """NVRTC refused the source. The message is its first error."""


@dataclass(frozen=True, slots=True)
class Usage:
    registers: int
    """For each thread."""
    spilled_bytes: int


@dataclass(frozen=True, slots=True)
class Binary:
    arch: str
    cubin: bytes
    usage: dict[str, Usage]
    """By kernel name."""


@cache
def _library() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError):
        raise Unavailable("NVRTC is not installed") from None
    return nvrtc


def nearest_arch(arch: str) -> str:
    """The newest architecture that NVRTC knows and `arch` includes, or else the oldest."""
    known = _call("nvrtcGetSupportedArchs")
    wanted = int(arch.removeprefix("sm_"))
    return f"sm_{max((number for number in known if number <= wanted), default=min(known))}"


def compile_source(source: str, arch: str) -> Binary:
    """Raises `CompileError`, or `Unavailable`."""
    kernels = source[source.index(_KERNELS_BEGIN) :]
    options = [f"--gpu-architecture={arch}".encode(), b"--ptxas-options=-v", b"-w"]
    text = _PREAMBLE + kernels
    if re.search(r"\bhalf\b", kernels):
        options.append(f"--include-path={_half_headers()}".encode())
        text = "#include <cuda_fp16.h>\n" + text
    program = _call("nvrtcCreateProgram", text.encode(), b"kernels.cu", 0, [], [])
    try:
        (status,) = _library().nvrtcCompileProgram(program, len(options), options)
        log = _read(program, "ProgramLog").decode(errors="replace")
        if status:
            errors = (line.strip() for line in log.splitlines() if "error" in line)
            raise CompileError(next(errors, status.name))
        usage = {
            found["name"]: Usage(int(found["registers"]), int(found["spilled"]))
            for found in _USAGE.finditer(log)
        }
        return Binary(arch, _read(program, "CUBIN"), usage)
    finally:
        _call("nvrtcDestroyProgram", program)


def _half_headers() -> str:
    from cuda.pathfinder import find_nvidia_header_directory

    folder = find_nvidia_header_directory("cudart")
    if folder is None:
        raise Unavailable("float16 needs the headers of nvidia-cuda-runtime-cu12")
    return str(folder)


def _read(program: Any, what: str) -> bytes:
    content = bytearray(_call(f"nvrtcGet{what}Size", program))
    _call(f"nvrtcGet{what}", program, content)
    return bytes(content)


def _call(name: str, *arguments: Any) -> Any:
    status, *results = getattr(_library(), name)(*arguments)
    if status:
        raise Unavailable(f"{name} failed with {status.name}")
    return results[0] if results else None
