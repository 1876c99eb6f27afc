"""What an engine is given. Each module of `engines` has `validate(case) -> Verdict`."""

from dataclasses import dataclass

from tophub_server.core.records import Record
from tophub_server.core.signatures import Signature
from tophub_server.core.targets import Target


@dataclass(frozen=True, slots=True)
class Options:
    seed: int = 0
    rpc: str | None = None
    """`HOST:PORT` of a TVM RPC server to run on."""
    listing: bool = False
    """Put the generated program into the verdict's metrics, as `listing`."""
    vta_config: str | None = None
    """The text of a `vta_config.json` that overrides the target's model."""


@dataclass(frozen=True, slots=True)
class Case:
    record: Record
    signature: Signature
    target: Target
    options: Options = Options()
    module: bytes | None = None
    """The workload line of a MetaSchedule record."""
