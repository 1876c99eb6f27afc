"""Keeps TVM from importing PyTorch into the product's own processes.

TVM imports it wherever it is installed, in order to take its tensors. That costs each process
seconds and 200 MB, and ours hand TVM only NumPy's arrays. Any other import of PyTorch goes through.
"""

import sys


class _Finder:
    @staticmethod
    def find_spec(name: str, _path: object = None, _target: object = None) -> None:
        if name == "torch" and any(map(_is_being_imported, ("tvm", "tvm_ffi"))):
            raise ModuleNotFoundError("TVM does without PyTorch in this process", name=name)


def _is_being_imported(name: str) -> bool:
    return getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False)


def keep_torch_from_tvm() -> None:
    sys.meta_path.insert(0, _Finder)
