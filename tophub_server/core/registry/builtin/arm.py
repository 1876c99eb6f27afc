"""Templates for Arm CPUs and microcontrollers."""

from tophub_server.core.registry.builtin import revisions as keys
from tophub_server.core.registry.builtin.vocabulary import (
    UNROLL,
    Knobs,
    annotations,
    choices,
    conv,
    dense,
    depthwise,
    during,
    optional,
    reorders,
    splits,
    template,
    transformed_conv,
    transposed,
)
from tophub_server.core.registry.builtin.x86 import BLOCKED_CONV, GROUPED_CONV
from tophub_server.core.registry.declarations import history, revision


def output_tiles(parts: int) -> Knobs:
    return splits(parts, tile_co="out_channels", tile_oh="out_h", tile_ow="out_w")


SPATIAL_PACK_LOOPS = reorders(reorder_0=10) + annotations(ann_reduce=2, ann_spatial=3)
NHWC_LOOPS = (
    reorders(reorder_conv=10)
    + annotations(ann_reduce=2)
    + during(annotations(ann_spatial=3), until="0.12")
    + during(annotations(ann_spatial=2), since="0.12")
)

_SPATIAL_PACK = output_tiles(2) + SPATIAL_PACK_LOOPS
_WINOGRAD = splits(2, tile_p=None, tile_k="out_channels", tile_c="in_channels") + annotations(
    ann_reduce=1, ann_spatial=2
)
# Every GEMM convolution defines these, but only the interleaved schedule reads them.
_GEMM = optional(
    reorders(reorder_gemm=2)
    + annotations(A_interleaved_unroll_vec=2)
    + choices("gemm_quantized_unroll")
)
_DSP = splits(2, tile_ow=None, tile_ci=None, tile_co=None) + UNROLL
_DEPTHWISE_TILES = splits(2, tile_c="out_channels", tile_h="out_h", tile_w="out_w")

TEMPLATES = (
    conv("conv2d_nchw_spatial_pack.arm_cpu", "NCHW", _SPATIAL_PACK),
    conv(
        "conv2d_nhwc_spatial_pack.arm_cpu", "NHWC", output_tiles(2) + NHWC_LOOPS + choices("compat")
    ),
    conv("conv2d_nchw_winograd.arm_cpu", "NCHW", _WINOGRAD),
    conv("conv2d_nchw_winograd_nnpack.arm_cpu", "NCHW", choices("winograd_nnpack_algorithm")),
    transformed_conv(
        "conv2d_nchw_winograd_nnpack_without_weight_transform.arm_cpu",
        "NCHW",
        revisions=history(
            revision("data kernel bias strides padding dilation out_dtype", fixed={"bias": None})
        ),
    ),
    conv("conv2d_NCHWc_int8.arm_cpu", "NCHW", BLOCKED_CONV, keys.CONV_WITH_LAYOUTS),
    conv("group_conv2d_nchw.arm_cpu", "NCHW", GROUPED_CONV, keys.GROUPED_CONV, since="0.8"),
    transposed("conv2d_transpose_nchw.arm_cpu", "NCHW", _SPATIAL_PACK),
    depthwise("depthwise_conv2d_nchw.arm_cpu", "NCHW", _DEPTHWISE_TILES + annotations(ann=3)),
    depthwise(
        "depthwise_conv2d_nchw_spatial_pack.arm_cpu",
        "NCHW",
        output_tiles(2)
        + reorders(reorder_0=9, reorder_1=7)
        + annotations(ann_reduce=2, ann_spatial=3)
        + choices("data_vec_inline conv_inline")
        + optional(choices("data_pad_inline")),
    ),
    depthwise(
        "depthwise_conv2d_nhwc.arm_cpu",
        "NHWC",
        _DEPTHWISE_TILES
        + choices("locate_output")
        + during(choices("unroll_tile") + optional(choices("data_pad_strategy")), since="0.8"),
    ),
    # Convolutions as matrix products
    conv(
        "conv2d_NHWC_quantized_interleaved.arm_cpu",
        "NHWC",
        _GEMM,
        keys.renamed(keys.CONV, was="conv2d_NHWC_quantized.arm_cpu", until="0.8"),
    ),
    transformed_conv(
        "conv2d_NHWC_quantized_interleaved_without_transform.arm_cpu",
        "NHWC",
        _GEMM,
        revisions=keys.renamed(
            keys.TRANSFORMED_CONV,
            was="conv2d_NHWC_quantized_without_transform.arm_cpu",
            until="0.8",
        ),
    ),
    conv("conv2d_NHWC_quantized_native.arm_cpu", "NHWC", _GEMM, since="0.8"),
    conv("conv2d_NHWC_hybrid.arm_cpu", "NHWC", _GEMM, since="0.15"),
    conv("conv2d_NHWC_hybrid_SVE.arm_cpu", "NHWC", _GEMM, since="0.17"),
    conv("conv2d_NHWC_hybrid_SME.arm_cpu", "NHWC", _GEMM, since="0.17"),
    *(
        transformed_conv(name, "NHWC", _GEMM, revisions=keys.TRANSFORMED_CONV, since=since)
        for name, since in {
            "conv2d_NHWC_quantized_native_without_transform.arm_cpu": "0.8",
            "conv2d_NHWC_hybrid_without_transform.arm_cpu": "0.15",
            "conv2d_NHWC_hybrid_SME_transposed_B.arm_cpu": "0.17",
        }.items()
    ),
    # Relay transposes and pads these weights ahead of time.
    dense("dense_gemm.arm_cpu", (), keys.DENSE_OR_MATMUL, since="0.17", kernel_layout=""),
    dense("matmul.arm_cpu.sme", (), keys.DENSE_OR_MATMUL, since="0.17", kernel_layout=""),
    # Microcontrollers
    conv(
        "conv2d_nhwc_dsp.arm_cpu",
        "NHWC",
        _DSP + reorders(reorder_0_simd=10),
        keys.renamed(
            keys.renamed(keys.CONV, was="conv2d_direct_simd.arm_cpu", until="0.8"),
            was="conv2d_nhwc_direct_simd.arm_cpu",
            until="0.9",
        ),
        kernel_layout="HWOI",
    ),
    conv(
        "conv1d_nwc_dsp.arm_cpu",
        "NWC",
        _DSP + reorders(reorder_0_simd=8),
        since="0.9",
        kernel_layout="WOI",
    ),
    depthwise("depthwise_conv2d_nhwc_dsp.arm_cpu", "NHWC", since="0.10"),
    dense("dense_dsp.arm_cpu", splits(2, tile_x=None, tile_y=None, tile_k=None), since="0.10"),
    conv("conv2d_direct.micro_dev", "NCHW", UNROLL, keys.CONV_WITH_LAYOUT, until="0.9"),
    # Bit-serial
    template(
        "bitserial_conv2d_nhwc.arm_cpu",
        "other",
        keys.BITSERIAL_CONV,
        splits(2, tile_co=None, tile_oh=None, tile_ow=None, tile_ci=None)
        + splits(2, tile_ah=None, tile_bco=None)
        + reorders(reorder_0=13),
        layout="NHWC",
    ),
    template(
        "bitserial_dense.arm_cpu",
        "other",
        keys.BITSERIAL_DENSE,
        splits(2, tile_k=None, tile_x=None, tile_y=None) + reorders(reorder_0=8),
    ),
)
