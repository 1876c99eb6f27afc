"""Workloads as TVM up to 0.6 spells them in log format 0.1, to format 0.2 keys and back.

Format 0.1 names the operator alone. The target and the config's template key (`direct`,
`winograd`) choose the implementation, which format 0.2 puts into the name.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from tophub_server.core.records.keys import Key, is_tensor
from tophub_server.core.registry.releases import Release
from tophub_server.core.targets import Target

_WINDOW = "data kernel strides padding"
_PLAIN = f"{_WINDOW} dilation out_dtype"
_WITH_LAYOUT = f"{_WINDOW} dilation layout out_dtype"
_WITH_LAYOUTS = f"{_WINDOW} dilation layout out_layout out_dtype"
_GROUPED = f"{_WINDOW} dilation groups out_dtype"
_TRANSPOSED = f"{_WINDOW} out_dtype"
_DENSE = "data weight bias out_dtype"
_BITSERIAL = f"{_WINDOW} activation_bits weight_bits pack_dtype out_dtype unipolar"
_BITSERIAL_DENSE = "data weight data_bits weight_bits pack_dtype out_dtype unipolar"
_DEFORMABLE = "data offset kernel strides padding dilation deformable_groups groups out_dtype"

# Each operator's argument lists, with the first release that asks so; `None` if no release did.
_WORKLOADS: dict[str, dict[str, tuple[int, int] | None]] = {
    "conv2d": {f"{_WINDOW} layout out_dtype": (0, 4), _WITH_LAYOUT: (0, 5)},
    "conv2d_NCHWc": {
        f"{_WINDOW} layout out_dtype": None,
        f"{_WINDOW} layout out_layout out_dtype": None,
        _WITH_LAYOUTS: None,
    },
    "depthwise_conv2d_nchw": {f"{_WINDOW} out_dtype": (0, 4), _PLAIN: (0, 5)},
    "group_conv2d_nchw": {_GROUPED: (0, 5)},
    "conv2d_transpose_nchw": {_TRANSPOSED: (0, 5), f"{_TRANSPOSED} output_padding": None},
    "deformable_conv2d_nchw": {_DEFORMABLE: (0, 6)},
    "dense": {"data weight": None, "data weight bias": (0, 4), _DENSE: (0, 6)},
    "batch_matmul": {"data weight": (0, 6)},
    "bitserial_conv2d_nchw": {_BITSERIAL: (0, 6)},
    "bitserial_conv2d_nhwc": {_BITSERIAL: (0, 6)},
    "bitserial_dense": {_BITSERIAL_DENSE: (0, 6)},
}
_DEFAULTS = {"dilation": (1, 1), "layout": "NCHW", "bias": None, "out_dtype": None}


@dataclass(frozen=True)
class Ancestor:
    """What a template was called in format 0.1."""

    template: str
    arguments: str
    """The arguments of the format 0.2 key."""
    operator: str
    backend: str
    template_key: str = "direct"
    layout: str = field(default="NCHW", kw_only=True)
    """The layout that the name implies, where the format 0.2 key has none."""


ANCESTORS = (
    Ancestor("conv2d_nchw.cuda", _PLAIN, "conv2d", "gpu"),
    Ancestor("conv2d_hwcn.cuda", _PLAIN, "conv2d", "gpu", layout="HWCN"),
    Ancestor("conv2d_nchw_winograd.cuda", _PLAIN, "conv2d", "gpu", "winograd"),
    Ancestor("conv2d_NCHWc_int8.cuda", _WITH_LAYOUT, "conv2d", "gpu", "int8"),
    Ancestor("depthwise_conv2d_nchw.cuda", _PLAIN, "depthwise_conv2d_nchw", "gpu"),
    Ancestor("group_conv2d_nchw.cuda", _GROUPED, "group_conv2d_nchw", "gpu"),
    Ancestor("group_conv2d_NCHWc_int8.cuda", _GROUPED, "group_conv2d_nchw", "gpu", "int8"),
    Ancestor("conv2d_transpose_nchw.cuda", _TRANSPOSED, "conv2d_transpose_nchw", "gpu"),
    Ancestor("deformable_conv2d_nchw.cuda", _DEFORMABLE, "deformable_conv2d_nchw", "gpu"),
    Ancestor("dense_small_batch.cuda", _DENSE, "dense", "gpu"),
    Ancestor("dense_large_batch.cuda", _DENSE, "dense", "gpu"),
    Ancestor("dense_int8.cuda", _DENSE, "dense", "gpu", "int8"),
    Ancestor("conv2d_nchw_spatial_pack.mali", _PLAIN, "conv2d", "mali"),
    Ancestor("conv2d_nchw_winograd.mali", _PLAIN, "conv2d", "mali", "winograd"),
    Ancestor("depthwise_conv2d_nchw.mali", _PLAIN, "depthwise_conv2d_nchw", "mali"),
    Ancestor("dense.mali", _DENSE, "dense", "mali"),
    Ancestor("conv2d_nchw_spatial_pack.bifrost", _PLAIN, "conv2d", "bifrost"),
    Ancestor("conv2d_nchw_winograd.bifrost", _PLAIN, "conv2d", "bifrost", "winograd"),
    Ancestor("dense.bifrost", _DENSE, "dense", "bifrost"),
    Ancestor("conv2d_NCHWc.intel_graphics", _WITH_LAYOUTS, "conv2d", "intel_graphics"),
    Ancestor("conv2d_NCHWc.intel_graphics", _WITH_LAYOUTS, "conv2d_NCHWc", "intel_graphics"),
    Ancestor(
        "depthwise_conv2d_nchw.intel_graphics", _PLAIN, "depthwise_conv2d_nchw", "intel_graphics"
    ),
    Ancestor("conv2d_nchw_spatial_pack.arm_cpu", _PLAIN, "conv2d", "arm_cpu"),
    Ancestor("conv2d_nhwc_spatial_pack.arm_cpu", _PLAIN, "conv2d", "arm_cpu", layout="NHWC"),
    Ancestor("conv2d_nchw_winograd.arm_cpu", _PLAIN, "conv2d", "arm_cpu", "winograd"),
    Ancestor("depthwise_conv2d_nchw.arm_cpu", _PLAIN, "depthwise_conv2d_nchw", "arm_cpu"),
    Ancestor(
        "depthwise_conv2d_nchw_spatial_pack.arm_cpu",
        _PLAIN,
        "depthwise_conv2d_nchw",
        "arm_cpu",
        "contrib_spatial_pack",
    ),
    Ancestor("conv2d_transpose_nchw.arm_cpu", _TRANSPOSED, "conv2d_transpose_nchw", "arm_cpu"),
    Ancestor("bitserial_conv2d_nhwc.arm_cpu", _BITSERIAL, "bitserial_conv2d_nhwc", "arm_cpu"),
    Ancestor("bitserial_dense.arm_cpu", _BITSERIAL_DENSE, "bitserial_dense", "arm_cpu"),
    Ancestor("conv2d_NCHWc.x86", _WITH_LAYOUTS, "conv2d", "cpu"),
    Ancestor("conv2d_NCHWc.x86", _WITH_LAYOUTS, "conv2d_NCHWc", "cpu"),
    Ancestor("depthwise_conv2d_NCHWc.x86", _WITH_LAYOUTS, "depthwise_conv2d_nchw", "cpu"),
    Ancestor("dense_nopack.x86", _DENSE, "dense", "cpu"),
    Ancestor("dense_pack.x86", _DENSE, "dense", "cpu"),
    Ancestor("batch_matmul.x86", "data weight", "batch_matmul", "cpu"),
    Ancestor("bitserial_conv2d_nchw.x86", _BITSERIAL, "bitserial_conv2d_nchw", "cpu"),
    Ancestor("bitserial_conv2d_nhwc.x86", _BITSERIAL, "bitserial_conv2d_nhwc", "cpu"),
    Ancestor("bitserial_dense.x86", _BITSERIAL_DENSE, "bitserial_dense", "cpu"),
    Ancestor("conv2d_packed.vta", _WITH_LAYOUT, "conv2d", "vta"),
    Ancestor("group_conv2d_packed.vta", _GROUPED, "group_conv2d_nchw", "vta"),
    Ancestor("conv2d_transpose_packed.vta", _TRANSPOSED, "conv2d_transpose_nchw", "vta"),
    Ancestor("dense_packed.vta", _DENSE, "dense", "vta"),
)
# One format 0.1 template became two; TVM 0.6 chose between the schedules by the number of rows.
_ROWS = {
    "dense_small_batch.cuda": range(32),
    "dense_large_batch.cuda": range(32, 2**63),
    "dense_nopack.x86": range(17),
    "dense_pack.x86": range(17, 2**63),
}
_BY_TEMPLATE = {ancestor.template: ancestor for ancestor in reversed(ANCESTORS)}
_BY_OPERATOR: dict[tuple[str, str, str], list[Ancestor]] = {}
for _ancestor in ANCESTORS:
    _BY_OPERATOR.setdefault(
        (_ancestor.operator, _ancestor.backend, _ancestor.template_key), []
    ).append(_ancestor)


def ancestor_of(template: str) -> Ancestor | None:
    return _BY_TEMPLATE.get(template)


def backends(target: Target) -> list[str]:
    """Where TVM 0.6 looks for an implementation, in order. It infers nothing from a triple."""
    named = [target.options.get("device", ""), *target.options.get("keys", "").split(",")]
    return [*named, "cpu" if target.kind in ("llvm", "c", "ext_dev") else "gpu"]


def task_arguments(workload: Key) -> list[Any]:
    """The arguments of the tuning task whose workload this is."""
    values = _named_values(workload) or {}
    return [
        values[name] if name in ("bias", "out_dtype") else unflatten(value)
        for name, value in zip(_argument_names(workload) or (), workload[1:], strict=False)
    ]


def unflatten(value: Any) -> Any:
    """Turns `(1, 3, "float32")` into a TENSOR, and leaves anything else as it is."""
    if type(value) is tuple and len(value) > 1 and type(value[-1]) is str:
        shape = value[:-1]
        if all(type(extent) is int for extent in shape):
            return ("TENSOR", shape, value[-1])
    return value


def flatten(value: Any) -> Any:
    if is_tensor(value):
        return (*value[1], value[2])
    if type(value) is tuple:
        return tuple(map(flatten, value))
    return 0 if value is None else value


def upgrade(workload: Key, backends: Iterable[str], template_key: str = "direct") -> Key | None:
    """The format 0.2 key, for the first of `backends` that has the operator; else `None`."""
    values = _named_values(workload)
    if values is None:
        return None
    for backend in backends:
        for ancestor in _BY_OPERATOR.get((workload[0], backend, template_key), ()):
            if _implements(ancestor, values):
                names = ancestor.arguments.split()
                names += ["output_padding"] if "output_padding" in values else []
                return (ancestor.template, *(values[name] for name in names))
    return None


def _argument_names(workload: Key) -> list[str] | None:
    forms = (form.split() for form in _WORKLOADS.get(workload[0], ()))
    return next((form for form in forms if len(form) == len(workload) - 1), None)


def _named_values(workload: Key) -> dict[str, Any] | None:
    names = _argument_names(workload)
    if names is None or is_tensor(workload[1]):
        return None
    values = _DEFAULTS | dict(zip(names, map(unflatten, workload[1:]), strict=True))
    if not is_tensor(values["data"]):
        return None
    values.setdefault("out_layout", values["layout"])
    # Format 0.1 writes `None` as 0.
    values.update({name: None for name in ("bias", "out_dtype") if values[name] == 0})
    padding = values.get("padding")
    if type(padding) is tuple and len(padding) == 2:
        values["padding"] = padding * 2
    return values


def _implements(ancestor: Ancestor, values: dict[str, Any]) -> bool:
    if ancestor.template in _ROWS:
        shape = values["data"][1]
        return bool(shape) and type(shape[0]) is int and shape[0] in _ROWS[ancestor.template]
    if ancestor.operator != "conv2d" or "layout" in ancestor.arguments:
        return True
    return bool(values["layout"] == ancestor.layout)


def downgrade(key: Key, release: Release) -> Key | None:
    """The workload that `release` asks for in place of `key`; `None` if it has no such thing."""
    ancestor = ancestor_of(key[0])
    if ancestor is None or len(key) - 1 != len(names := ancestor.arguments.split()):
        return None
    forms = _WORKLOADS[ancestor.operator]
    released = [form for form, since in forms.items() if since and since <= release]
    if not released:
        return None
    values = {"layout": ancestor.layout, **dict(zip(names, key[1:], strict=True))}
    padding = values.get("padding")
    if type(padding) is tuple and len(padding) == 4:
        values["padding"] = padding[:2]
    workload = (ancestor.operator, *(flatten(values[name]) for name in released[-1].split()))
    # Whatever the older spelling has no room for, such as uneven padding, shows on the way back.
    same = upgrade(workload, [ancestor.backend], ancestor.template_key) == key
    return workload if same else None
