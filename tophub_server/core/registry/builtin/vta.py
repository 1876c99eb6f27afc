"""VTA's templates. Extents count blocks, not elements."""

from tophub_server.core.registry.builtin import revisions as keys
from tophub_server.core.registry.builtin.vocabulary import choices, conv, dense, splits, transposed

_CONV = splits(
    2, tile_b="batch", tile_h="out_h", tile_w="out_w", tile_ci="in_channels", tile_co="out_channels"
) + choices("oc_nthread h_nthread")

# VTA left TVM's tree after 0.18, but its package still runs on top of 0.19.
TEMPLATES = (
    conv("conv2d_packed.vta", "NCHW", _CONV, keys.CONV_WITH_LAYOUT),
    conv("group_conv2d_packed.vta", "NCHW", _CONV, keys.GROUPED_CONV),
    transposed("conv2d_transpose_packed.vta", "NCHW", _CONV, kernel_layout="OIHW"),
    dense(
        "dense_packed.vta",
        splits(2, tile_b="rows", tile_ci="inner", tile_co="columns") + choices("oc_nthread"),
    ),
)
