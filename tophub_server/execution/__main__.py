"""The program of every child. Any interpreter gets this package, and none of those beside it."""

import importlib.util
import sys
from pathlib import Path

_folder = Path(__file__).resolve().parent
# Python put this folder first on the path, where its modules would shadow the user's.
sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != _folder]
_spec = importlib.util.spec_from_file_location("tophub_server", _folder.parent / "__init__.py")
assert _spec and _spec.loader
sys.modules[_spec.name] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(sys.modules[_spec.name])
importlib.import_module("tophub_server.execution.imports").keep_torch_from_tvm()
importlib.import_module("tophub_server.execution.protocol").serve()
