"""Refuses, at import, a TVM on which the compiler would fail later with no clear cause."""

import tvm

from tophub_server.core.errors import BadInput

_ADVICE = "run pip install 'apache-tvm>=0.27,<0.28' 'apache-tvm-ffi==0.1.14.post0'"


class UnsupportedTVM(ImportError, BadInput):
    pass


def _check() -> None:
    if not tvm.__version__.startswith("0.27."):
        raise UnsupportedTVM(f"building needs TVM 0.27, and this is {tvm.__version__}; {_ADVICE}")
    import tvm_ffi  # Older releases of TVM do not have it.

    # TVM's wheel allows later versions, which crash the process when a function is saved as JSON.
    if not tvm_ffi.__version__.startswith("0.1.14"):
        raise UnsupportedTVM(
            f"TVM 0.27 needs apache-tvm-ffi 0.1.14, and this is {tvm_ffi.__version__}; {_ADVICE}"
        )


_check()
