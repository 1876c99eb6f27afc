"""Compile a Relax model with no tuning, from AutoTVM's records.

Needs a server into which TopHub's llvm_v0.04.log has been imported.
"""

import tvm
from relax_model import RESNET_STAGE
from tvm.s_tir.meta_schedule.relax_integration import compile_relax

from tophub_server.integrations.meta_schedule import Database

target = {"kind": "llvm", "mcpu": tvm.target.codegen.llvm_get_system_cpu()}
database = Database(port="llvm@v0.04", strict=True)
executable = compile_relax(database, RESNET_STAGE.module(), target, params=None)
print(database.summary())

RESNET_STAGE.check(executable)
print("The output equals NumPy's.")
