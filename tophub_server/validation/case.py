"""What an engine is given. Each module of `engines` has `validate(case) -> Verdict`."""

import base64
import pickle
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import ParamSpec, cast

from tophub_server.core.errors import BadInput
from tophub_server.core.operators.signatures import Signature
from tophub_server.core.records import Record
from tophub_server.core.targets import Target
from tophub_server.core.verdicts import OUTCOMES, Code, Verdict
from tophub_server.execution.protocol import Refusal

_P = ParamSpec("_P")


@dataclass(frozen=True, slots=True)
class ValidationOptions:
    seed: int = 0
    rpc: str | None = None
    """`HOST:PORT` of a TVM RPC server to run on."""
    listing: bool = False
    """Put the generated program into the verdict's metrics, as `listing`."""
    vta_config: str | None = None
    """The text of a `vta_config.json` that overrides the target's `-model`."""
    device: str | None = None
    """The operator's word that this machine, or the RPC server, is the device of this `-model`."""
    python: str | None = None
    """The interpreter of the user's own TVM. If set, the `legacy` engine does the work."""
    spare_python: str | None = None
    """An interpreter with the user's TVM, for only the records that `current` cannot judge."""
    pack: str | None = None
    """A folder in which to leave each correct CUDA kernel, for a GPU on another machine."""
    pack_arch: str | None = None
    """What to compile those for, if not for the record's own device."""

    def __post_init__(self) -> None:
        if self.seed < 0:
            raise BadInput(f"the seed must not be negative, and is {self.seed}")
        if self.pack_arch is not None and not re.fullmatch("sm_[0-9]{2,3}", self.pack_arch):
            raise BadInput(f"{self.pack_arch!r} is no CUDA architecture; write it like sm_87")
        if self.rpc is not None:
            rpc_address(self.rpc)


@dataclass(frozen=True, slots=True)
class Case:
    record: Record
    signature: Signature
    target: Target
    options: ValidationOptions = ValidationOptions()
    module: bytes | None = None
    """The workload line of a MetaSchedule record."""

    def packed(self) -> str:
        """The case for a child of ours. JSON would lose the tuples of its key and knobs."""
        return base64.b64encode(pickle.dumps(self)).decode()


def verdict_of(refusal: Refusal) -> Verdict:
    """The verdict that a refusal stands for. One with no verdict's code shows nothing."""
    code = cast(Code, refusal.code if refusal.code in OUTCOMES else "engine_failed")
    return Verdict.of(code, reason=str(refusal), **{"evidence": None, **refusal.fields})


def refusals_as_verdicts(check: Callable[_P, Verdict]) -> Callable[_P, Verdict]:
    """Lets any step of a check have the last word, by raising a `Refusal`."""

    @wraps(check)
    def checked(*arguments: _P.args, **keywords: _P.kwargs) -> Verdict:
        try:
            return check(*arguments, **keywords)
        except Refusal as refusal:
            return verdict_of(refusal)

    return checked


def rpc_address(text: str | None) -> tuple[str, int] | None:
    if text is None:
        return None
    host, _, port = text.rpartition(":")
    if not (host and port.isdecimal() and len(port) <= 5 and 0 < int(port) < 65_536):
        raise BadInput(f"{text!r} is no RPC address; write HOST:PORT, such as 127.0.0.1:9090")
    return host.strip("[]"), int(port)
