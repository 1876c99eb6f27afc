"""Compile a Relax model with the schedules that meta_schedule_tune.py left on the server."""

from relax_model import SMALL
from tvm.s_tir.meta_schedule.relax_integration import compile_relax

from tophub_server.integrations.meta_schedule import Database

database = Database("example-tuned", port=False, strict=True)
executable = compile_relax(database, SMALL.module(), "llvm", params=None)
print(database.summary())

SMALL.check(executable)
print("The output equals NumPy's.")
