"""No AutoTVM templates: the keys that describe a convolution found in a MetaSchedule workload."""

from tophub_server.core.registry.builtin.revisions import WINDOW
from tophub_server.core.registry.builtin.vocabulary import template
from tophub_server.core.registry.declarations import history, revision

TEMPLATES = (
    template(
        "conv.meta_schedule",
        "conv",
        history(revision(f"{WINDOW} dilation groups layout out_dtype")),
    ),
    template(
        "conv_transpose.meta_schedule",
        "conv_transpose",
        history(revision(f"{WINDOW} output_padding groups layout out_dtype")),
    ),
)
