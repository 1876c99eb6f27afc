"""A back end with a pass and a rule that the product lacks, added by declaration alone."""

from tvm import relax

from tophub_server.compiler import backends
from tophub_server.compiler.passes import graph
from tophub_server.compiler.rules.space import Config, Space

TARGET = "llvm -keys=toy,cpu -num-cores=1"


def without_double_negation(module):
    def rewrite(seen, call):
        inner = seen.source(call.args[0])
        return (
            inner.args[0] if graph.operator(call) == graph.operator(inner) == "negative" else None
        )

    return graph.rewrite(module, rewrite)


class Strips(Space):
    rule = "strips"

    def pick(self):
        return Config.of(self.rule, {"width": 2})

    def choices(self):
        return {"width": [2, 4, 8]}

    def _schedule(self, schedule, config):
        (block,) = schedule.get_output_blocks(schedule.get_sblock("root"))
        schedule.vectorize(
            schedule.split(schedule.get_loops(block)[-1], [None, config["width"]])[1]
        )


TOY = backends.Backend(
    "toy",
    lambda target: "toy" in target.keys,
    passes=(relax.transform.ConvertToDataflow(1), without_double_negation),
    rules=(lambda kernel: [Strips(kernel.module)],),
)


def declare():
    backends.BACKENDS.insert(0, TOY)
