"""Tune a Relax model into the package `example-tuned`. Needs a server, and TOPHUB_TOKEN.

meta_schedule_compile.py then builds from it.
"""

import tempfile

import tvm
from relax_model import SMALL
from tvm import relax
from tvm.s_tir import meta_schedule as ms

from tophub_server.integrations.meta_schedule import Database


def build(module, target, _params):
    """TVM's own build function first imports every tensor intrinsic, and so times out."""
    return tvm.tirx.build(module, target)


def main():
    target = tvm.target.Target({"kind": "llvm", "num-cores": 2})
    # The tuner sees only functions that are fused already, as `compile_relax` will fuse them.
    module = relax.get_pipeline("zero")(SMALL.module())
    database = Database("example-tuned", target=target)
    with tempfile.TemporaryDirectory() as work_dir:
        ms.relax_integration.tune_relax(
            module,
            params={},
            target=target,
            work_dir=work_dir,
            database=database,
            max_trials_global=4,
            num_trials_per_iter=4,
            strategy="replay-trace",
            cost_model="random",
            builder=ms.builder.LocalBuilder(max_workers=1, timeout_sec=300, f_build=build),
            runner=ms.runner.LocalRunner(timeout_sec=300),
            seed=0,
        )
    trials = len(database.get_all_tuning_records())
    print(f"{trials} trials were {'uploaded' if database.flush() else 'spooled'}.")


if __name__ == "__main__":
    main()
