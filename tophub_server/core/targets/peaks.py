"""Upper bounds on how fast a device can be, to tell a glitch from a measurement.

Each is above the fastest hardware of its kind, so a cost that breaks one is certainly wrong.
"""

import re
from functools import lru_cache

from tophub_server.core.targets.devices import hardware_of
from tophub_server.core.targets.gpu_limits import known_limits
from tophub_server.core.targets.parsing import Target
from tophub_server.core.targets.processors import processor_of

_MOST_CORES = 128
_CPU_ISSUES = 2 * 5e9
"""Vector multiply-adds a second on one core: two units at 5 GHz."""
_MATRIX_UNITS = 32
"""How much faster tensor cores and AMX multiply numbers of up to 16 bits."""
_WINOGRAD_SAVING = 6
_GPU_PEAK = 64e12
_GPU_PEAKS = {"mali": 4e12, "adreno": 4e12}
_NVIDIA_PEAKS = {"sm_53": 0.5e12, "sm_62": 0.5e12, "sm_72": 1e12, "sm_87": 3e12}
_NVIDIA_BEFORE_AMPERE = 9e12
_VTA_HERTZ = 1e9


@lru_cache(maxsize=1024)
def peak_rate(target: Target, template: str, dtype: str) -> float | None:
    """The most multiply-adds that a device does in a second, or `None` for an unknown one."""
    width = re.search(r"\d{1,2}", dtype)
    bits = max(1, int(width[0])) if width else 32
    saving = _WINOGRAD_SAVING if "winograd" in template else 1
    if build := re.match(r"VTA (\d{1,3})x(\d{1,3})_", hardware_of(target)):
        return int(build[1]) * int(build[2]) ** 2 * _VTA_HERTZ or None
    saving *= _MATRIX_UNITS if bits <= 16 or "tensorcore" in template else 1
    if "gpu" in target.keys:
        return saving * _gpu_peak(target)
    if cpu := processor_of(target):
        return saving * (cpu.cores or _MOST_CORES) * max(4, cpu.lanes()) * _CPU_ISSUES
    return None


def _gpu_peak(target: Target) -> float:
    limits = known_limits(target)
    if arch := limits and limits.arch:
        is_old = int(arch[3:]) < 80
        return _NVIDIA_PEAKS.get(arch, _NVIDIA_BEFORE_AMPERE if is_old else _GPU_PEAK)
    return _GPU_PEAKS.get(hardware_of(target).split()[0], _GPU_PEAK)
