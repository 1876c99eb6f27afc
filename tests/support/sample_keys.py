"""Keys and records to test the registry, lint and migration with."""

import json
import os
import subprocess
from pathlib import Path

from tophub_server.core.migrate import Migration
from tophub_server.core.records import Config, Knob, Record
from tophub_server.formats import log


def tensor(*shape, dtype="float32"):
    return ("TENSOR", shape, dtype)


def conv_key(
    template="conv2d_nchw.cuda", *, batch=1, kernel=3, padding=(1, 1, 1, 1), dtype="float32"
):
    data, weights = tensor(batch, 8, 16, 16, dtype=dtype), tensor(4, 8, kernel, kernel, dtype=dtype)
    layouts = ("NCHW", "NCHW") if "NCHWc" in template else ()
    return (template, data, weights, (1, 1), padding, (1, 1), *layouts, dtype)


def transposed_key(template="conv2d_transpose_nchw.cuda", *rest, out_channels=4):
    """Without `rest`, the key from before `output_padding`."""
    operands = (tensor(1, 8, 16, 16), tensor(8, out_channels, 2, 2))
    return (template, *operands, (2, 2), (0, 0, 0, 0), "float32", *rest)


def config(**knobs):
    """A tuple of integers is a split; give any other kind as `["re", value]`."""
    return Config(
        tuple(
            Knob(name, *value)
            if isinstance(value, list)
            else Knob(name, "sp" if isinstance(value, tuple) else "ot", value)
            for name, value in knobs.items()
        )
    )


_UNROLL = {"auto_unroll_max_step": 0, "unroll_explicit": 0}
_TILES = dict.fromkeys(("tile_f", "tile_y", "tile_x"), (-1, 1, 1, 1))
CUDA_KNOBS = _TILES | dict.fromkeys(("tile_rc", "tile_ry", "tile_rx"), (-1, 1)) | _UNROLL
CUDA_TRANSPOSED_KNOBS = (
    _TILES | {"tile_n": (-1, 1, 1, 1), "tile_rc": (-1, 1, 1), "fuse_yx": 0} | _UNROLL
)


def record(key=None, knobs=None, *, target="cuda -model=v100", cost=0.001, line=1, **rest):
    key = key or conv_key()
    if knobs is None:
        knobs = CUDA_TRANSPOSED_KNOBS if "transpose" in key[0] else CUDA_KNOBS
    return Record(target, key, config(**knobs), (cost,), line=line, **rest)


def published(data, name):
    return log.read_file(data / "tophub" / f"{name}.log").records


def oracle_rows(data, name):
    return [json.loads(line) for line in (data / "tvm-0.19" / name).read_text().splitlines()]


def ask_tvm019(python, job, question, **environment):
    """Run a job of `tvm019_keys.py` in TVM 0.19."""
    script = Path(__file__).with_name("tvm019_keys.py")
    done = subprocess.run(
        [python, "-I", script, job],
        input=json.dumps(question),
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


def sample_arguments(template, *, batch=16, channels=32, size=12, window=3, dtype="float32"):
    """A value for every argument that a revision of this built-in template may have."""
    rank = template.rank or 2
    groups = 2 if "group_" in template.name else 1
    outputs, inputs = 2 * channels, channels // groups
    if template.grouping == "depthwise":
        outputs, inputs = channels, 1
    extents = {
        "N": batch,
        "C": channels,
        "O": outputs,
        "I": inputs,
        "H": size,
        "W": size + 2,
        "D": 6,
    }
    layout = template.layout or "NCHW"
    kernel_layout = template.kernel_layout if template.layout else ""
    kernel = [window if axis in "DHW" else extents[axis] for axis in kernel_layout or "OIHW"]
    values = {
        "data": tensor(*(extents[axis] for axis in layout), dtype=dtype),
        "kernel": tensor(*kernel, dtype=dtype),
        "strides": (1,) * rank,
        "padding": (window // 2,) * (2 * rank),
        "dilation": (1,) * rank,
        "output_padding": (0,) * rank,
        "groups": groups if "groups" in template.arguments else 1,
        "layout": layout,
        "out_layout": layout,
        "out_dtype": "int32" if "int" in dtype else dtype,
        "bias": None,
        "transpose_a": 0,
        "transpose_b": 1,
    }
    if template.family in ("dense", "batch_matmul"):
        lead = (2,) if template.family == "batch_matmul" else ()
        values["data"] = tensor(*lead, batch, channels, dtype=dtype)
        values["weight"] = tensor(*lead, outputs, channels, dtype=dtype)
        values["out_shape"] = (*lead, batch, outputs)
    return {name: values.get(name, 1) for name in template.arguments}


def sample_key(template, revision, **sizes):
    values = sample_arguments(template, **sizes) | dict(revision.fixed)
    return (revision.name or template.name, *(values[name] for name in revision.arguments))


def migrate(records, registry, release, **options):
    migration = Migration(registry, release, **options)
    return [new for each in records for new in migration.apply(each)], migration.findings
