"""No AutoTVM templates: the keys that describe the operator found in a MetaSchedule workload."""

from tophub_server.core.registry.builtin.revisions import WINDOW
from tophub_server.core.registry.builtin.vocabulary import template
from tophub_server.core.registry.declarations import history, revision

_PRODUCT = "data weight out_dtype transpose_a transpose_b"
_ARGUMENTS = {
    "conv": f"{WINDOW} dilation groups layout out_dtype",
    "conv_transpose": f"{WINDOW} output_padding groups layout out_dtype",
    "dense": _PRODUCT,
    "batch_matmul": _PRODUCT,
}

_POOL = "data kind window strides padding dilation"

TEMPLATES = (
    *(
        template(f"{family}.meta_schedule", family, history(revision(arguments)))
        for family, arguments in _ARGUMENTS.items()
    ),
    template("pool.meta_schedule", "other", history(revision(_POOL))),
)
