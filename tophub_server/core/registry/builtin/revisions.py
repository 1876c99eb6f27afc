"""The key histories that templates share."""

from dataclasses import replace

from tophub_server.core.registry.declarations import Revision, history, revision
from tophub_server.core.registry.releases import parse_release

Revisions = tuple[Revision, ...]

WINDOW = "data kernel strides padding"

CONV = history(revision(f"{WINDOW} dilation out_dtype"))
CONV_WITH_LAYOUT = history(revision(f"{WINDOW} dilation layout out_dtype"))
CONV_WITH_LAYOUTS = history(revision(f"{WINDOW} dilation layout out_layout out_dtype"))
GROUPED_CONV = history(revision(f"{WINDOW} dilation groups out_dtype"))
TRANSFORMED_CONV = history(revision(f"{WINDOW} dilation out_dtype kernel_size output_channels"))
CONV3D = history(
    revision(f"{WINDOW} dilation out_dtype"),
    revision(f"{WINDOW} dilation groups out_dtype", "0.9", "inserted groups after dilation"),
)
TRANSPOSED_CONV = history(
    revision(f"{WINDOW} out_dtype"),
    revision(f"{WINDOW} out_dtype output_padding", "0.7", "appended output_padding"),
)

_DENSE = "data weight bias out_dtype"
_NO_BIAS = {"bias": None}
DENSE = (
    # NNVM, which 0.7 dropped, passed a bias and no out_dtype.
    revision(
        _DENSE,
        until="0.7",
        fixed={"out_dtype": None},
        alternative=True,
        rare="NNVM builds",
    ),
    # Relay adds the bias in an operator of its own.
    revision(_DENSE, fixed=_NO_BIAS),
)
MATMUL = history(revision(f"{_DENSE} transpose_a transpose_b", fixed=_NO_BIAS))
DENSE_OR_MATMUL = (revision(_DENSE, fixed=_NO_BIAS), replace(MATMUL[0], alternative=True))

_BATCH_MATMUL = "data weight out_shape out_dtype transpose_a transpose_b"
_APPENDED = "appended out_shape, out_dtype, transpose_a and transpose_b"
_EARLY_BATCH_MATMUL = (
    revision("data weight"),
    # Development versions of 0.8 added the arguments one at a time.
    revision("data weight out_shape", "0.8"),
    revision("data weight out_shape out_dtype", "0.8"),
)
_WITHOUT_DTYPE = revision(_BATCH_MATMUL, "0.8", _APPENDED, fixed={"out_dtype": None})
BATCH_MATMUL = history(*_EARLY_BATCH_MATMUL, revision(_BATCH_MATMUL, "0.8", _APPENDED))
LIBRARY_BATCH_MATMUL = history(*_EARLY_BATCH_MATMUL, _WITHOUT_DTYPE)
CUDA_BATCH_MATMUL = history(
    *_EARLY_BATCH_MATMUL,
    _WITHOUT_DTYPE,
    revision(_BATCH_MATMUL, "0.9", "began to pass out_dtype in place of null"),
)

BITSERIAL_CONV = history(
    revision(f"{WINDOW} activation_bits weight_bits pack_dtype out_dtype unipolar")
)
BITSERIAL_DENSE = history(
    revision("data weight data_bits weight_bits pack_dtype out_dtype unipolar")
)


def renamed(revisions: Revisions, *, was: str, until: str) -> Revisions:
    """The same arguments, under the name `was` before the release `until`."""
    release = parse_release(until)
    before = [
        replace(r, name=r.name or was, until=min(r.until or release, release))
        for r in revisions
        if r.since < release
    ]
    after = [
        replace(r, since=release, change="renamed the template") if r.since < release else r
        for r in revisions
        if r.until is None or r.until > release
    ]
    return (*before, *after)
