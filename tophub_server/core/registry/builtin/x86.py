"""Templates for x86, which every other CPU falls back on."""

from collections.abc import Mapping
from typing import Any

from tophub_server.core.registry.builtin import revisions as keys
from tophub_server.core.registry.builtin.vocabulary import (
    annotations,
    batch_matmul,
    choices,
    conv,
    dense,
    depthwise,
    during,
    only_if,
    optional,
    ragged,
    reorders,
    splits,
    template,
)
from tophub_server.core.registry.declarations import history, revision


def _is_pointwise(fields: Mapping[str, Any]) -> bool:
    return bool(fields["kernel"][1][2:4] == (1, 1))


def _has_window(fields: Mapping[str, Any]) -> bool:
    return not _is_pointwise(fields)


_ROW = ragged(splits(2, tile_ow="out_w"))
_BLOCKS = splits(2, tile_ic="in_channels", tile_oc="out_channels") + _ROW
BLOCKED_CONV = (
    _BLOCKS
    + only_if(_is_pointwise, choices("tile_oh"))
    + only_if(_has_window, choices("unroll_kw"))
)
_UNROLLED_CONV = _BLOCKS + during(choices("unroll_kw"), since="0.7")
# The channel splits divide all channels, not those of one group.
GROUPED_CONV = splits(2, tile_ic=None, tile_oc=None) + _ROW + choices("unroll_kw")
_BITSERIAL_CONV = (
    splits(2, tile_co=None, tile_oh=None, tile_ow=None, tile_ah=None, tile_bco=None)
    + annotations(ann_reduce=4)
    + reorders(reorder_0=12)
)
# The VNNI schedule and the AMX one split differently, and the target's CPU picks one.
_INT8_PRODUCT = splits(None, tile_y=None) + optional(splits(5, tile_x=None, tile_k=None))
_SPARSE = history(revision("data weight_data weight_indices weight_indptr layout"))

TEMPLATES = (
    conv("conv2d_NCHWc.x86", "NCHW", BLOCKED_CONV, keys.CONV_WITH_LAYOUTS),
    conv("conv2d_NCHWc_int8.x86", "NCHW", BLOCKED_CONV, keys.CONV_WITH_LAYOUTS),
    depthwise(
        "depthwise_conv2d_NCHWc.x86", "NCHW", _UNROLLED_CONV, revisions=keys.CONV_WITH_LAYOUTS
    ),
    conv("group_conv2d_nchw.x86", "NCHW", GROUPED_CONV, keys.GROUPED_CONV, since="0.8"),
    conv("conv2d_nchw_dnnl.x86", "NCHW", since="0.9"),
    conv("conv2d_nhwc_dnnl.x86", "NHWC", since="0.9"),
    conv("conv3d_ncdhw.x86", "NCDHW", _UNROLLED_CONV, keys.CONV3D),
    conv("conv3d_ndhwc.x86", "NDHWC", _UNROLLED_CONV, keys.CONV3D),
    dense("dense_nopack.x86", splits(2, tile_y="rows", tile_x="columns", tile_k="inner")),
    dense(
        "dense_pack.x86",
        splits(3, tile_y="rows", tile_x="columns")
        + splits(2, tile_k="inner")
        + during(splits(2, tile_inner="rows"), since="0.8"),
    ),
    dense(
        "dense_int8.x86",
        _INT8_PRODUCT,
        keys.renamed(keys.DENSE, was="dense_vnni.x86", until="0.12"),
        since="0.9",
    ),
    dense("dense_cblas.x86"),
    dense("dense_mkl.x86"),
    dense("dense_dnnl.x86", (), keys.renamed(keys.DENSE, was="dense_mkldnn.x86", until="0.9")),
    dense("matmul_cblas.x86", (), keys.MATMUL, since="0.8"),
    dense("matmul_mkl.x86", (), keys.MATMUL, since="0.8"),
    dense(
        "matmul_dnnl.x86",
        (),
        keys.renamed(keys.MATMUL, was="matmul_mkldnn.x86", until="0.9"),
        since="0.8",
    ),
    batch_matmul("batch_matmul.x86", splits(2, tile_y="rows", tile_x="columns", tile_k="inner")),
    batch_matmul(
        "batch_matmul_int8.x86",
        _INT8_PRODUCT + choices("layout_trans_compute_root"),
        keys.renamed(keys.BATCH_MATMUL, was="batch_matmul_vnni.x86", until="0.12"),
        since="0.9",
    ),
    batch_matmul("batch_matmul_cblas.x86", (), keys.LIBRARY_BATCH_MATMUL),
    batch_matmul("batch_matmul_mkl.x86", (), keys.LIBRARY_BATCH_MATMUL, since="0.8"),
    template(
        "bitserial_conv2d_nchw.x86", "other", keys.BITSERIAL_CONV, _BITSERIAL_CONV, layout="NCHW"
    ),
    template(
        "bitserial_conv2d_nhwc.x86", "other", keys.BITSERIAL_CONV, _BITSERIAL_CONV, layout="NHWC"
    ),
    template(
        "bitserial_dense.x86",
        "other",
        keys.BITSERIAL_DENSE,
        splits(2, tile_k=None, tile_y=None, tile_x=None)
        + reorders(reorder_0=8)
        + annotations(ann_reduce=2, ann_spatial=2),
    ),
    template("conv3x3_spNCHW.x86", "other", _SPARSE, splits(3, tile_hw=None, tile_ckk=None), "0.8"),
    template(
        "conv3x3_spNHWC.x86",
        "other",
        _SPARSE,
        splits(3, tile_y=None) + splits(2, tile_x=None),
        since="0.8",
    ),
)
