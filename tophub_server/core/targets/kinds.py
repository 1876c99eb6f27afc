"""What TVM knows about each kind of target, over all its releases."""

from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class TargetKind:
    keys: tuple[str, ...]
    """The keys that a target has unless it gives `-keys`."""
    options: str = ""
    """The options that only this kind has, separated by spaces."""
    defaults: dict[str, str] = field(default_factory=dict)
    """Values that TVM fills in and prints, so that writing them changes nothing."""


COMMON_OPTIONS = "keys tag device model libs host from_device target_device_type"

_LIMITS = "max_num_threads max_threads_per_block max_shared_memory_per_block thread_warp_size"
_NVIDIA = {"max_num_threads": "1024", "thread_warp_size": "32"}
_PORTABLE = {"max_num_threads": "256", "max_threads_per_block": "256", "thread_warp_size": "1"}

KINDS = {
    "llvm": TargetKind(
        ("cpu",),
        "mattr mcpu mtriple mfloat-abi mabi num-cores opt-level cl-opt jit vector-width fast-math "
        "fast-math-nnan fast-math-ninf fast-math-nsz fast-math-arcp fast-math-contract "
        "fast-math-reassoc",
    ),
    "c": TargetKind(("cpu",), "mcpu march workspace-byte-alignment constants-byte-alignment"),
    "cuda": TargetKind(
        ("cuda", "gpu"), f"{_LIMITS} mcpu arch registers_per_block l2_cache_size_bytes", _NVIDIA
    ),
    "nvptx": TargetKind(("cuda", "gpu"), f"{_LIMITS} mcpu mtriple", _NVIDIA),
    "rocm": TargetKind(
        ("rocm", "gpu"),
        f"{_LIMITS} mcpu mtriple mattr",
        _PORTABLE | {"thread_warp_size": "64", "max_shared_memory_per_block": "65536"},
    ),
    "opencl": TargetKind(
        ("opencl", "gpu"),
        f"{_LIMITS} texture_spatial_limit max_function_args image_base_address_alignment",
        _PORTABLE
        | {
            "max_shared_memory_per_block": "16384",
            "texture_spatial_limit": "16384",
            "texture_depth_limit": "2048",
            "max_function_args": "128",
            "image_base_address_alignment": "64",
        },
    ),
    "metal": TargetKind(
        ("metal", "gpu"),
        f"{_LIMITS} max_function_args",
        _PORTABLE
        | {
            "thread_warp_size": "16",
            "max_shared_memory_per_block": "32768",
            "max_function_args": "31",
        },
    ),
    "vulkan": TargetKind(
        ("vulkan", "gpu"),
        f"{_LIMITS} mattr supports_float16 supports_float32 supports_float64 supports_int8 "
        "supports_int16 supports_int32 supports_int64 supports_8bit_buffer supports_16bit_buffer "
        "supports_storage_buffer_storage_class supports_push_descriptor "
        "supports_dedicated_allocation supports_integer_dot_product supports_cooperative_matrix "
        "supported_subgroup_operations max_block_size_x max_block_size_y max_block_size_z "
        "max_push_constants_size max_uniform_buffer_range max_storage_buffer_range "
        "max_per_stage_descriptor_storage_buffer device_type device_name driver_name "
        "driver_version vulkan_api_version max_spirv_version",
        _PORTABLE | {"supports_float32": "1", "supports_int32": "1"},
    ),
    "webgpu": TargetKind(("webgpu", "gpu"), "max_num_threads", {"max_num_threads": "256"}),
    "hexagon": TargetKind(
        ("hexagon", "cpu"), "mattr mcpu mtriple llvm-options num-cores vtcm-capacity"
    ),
    "trn": TargetKind(
        (), "num-cores partition_size max_sbuf_size_per_partition max_psum_size_per_partition"
    ),
    "sdaccel": TargetKind(("sdaccel", "hls")),
    "aocl": TargetKind(("aocl", "hls")),
    "aocl_sw_emu": TargetKind(("aocl", "hls")),
    "opengl": TargetKind(("opengl",)),
    "stackvm": TargetKind(("cpu",)),
    "ext_dev": TargetKind(()),
    "hybrid": TargetKind(()),
    "composite": TargetKind((), "devices"),
}

RETIRED_OPTIONS = {
    "shared_memory_per_block": (0, 9),
    "executor": (0, 10),
    "interface-api": (0, 10),
    "link-params": (0, 10),
    "runtime": (0, 10),
    "system-lib": (0, 10),
    "unpacked-api": (0, 10),
}
"""Options, and the first release in which one of them aborts the load of a whole log."""

CORTEX_M = ("cortex-m0", "cortex-m3", "cortex-m4", "cortex-m55", "cortex-m7", "cortex-m85")

PINNED_PACKAGES = {
    "arm_cpu": "v0.08",
    "llvm": "v0.04",
    "cuda": "v0.10",
    "rocm": "v0.05",
    "opencl": "v0.04",
    "mali": "v0.06",
    "intel_graphics": "v0.02",
    "vta": "v0.10",
    "amd_apu": "v0.01",
    "adreno": "v0.01",
}
"""The packages that TVM 0.8 to 0.19 download by themselves."""

PACKAGE_ALIASES = {"vtacpu": "vta", "webgpu": "opencl", "vulkan": "opencl", "nvptx": "cuda"}
