"""Safe defaults for a miss: legal configs that nobody has measured."""

from collections.abc import Sequence
from dataclasses import dataclass

from tophub_server.core.operators.signatures import Signature
from tophub_server.core.records import Config


@dataclass(frozen=True, slots=True)
class Suggestion:
    config: Config | None
    """The suggested config, or `None` if no legal one exists."""
    basis: str
    """How the config was chosen, or why there is none."""


def nearest_config(
    asked: Signature, nearest: Sequence[tuple[Signature, Config]]
) -> tuple[Signature | None, Config]:
    """The nearest stored schedule of the asked template; an empty config if there is none."""
    return next(
        (pair for pair in nearest if pair[0].template == asked.template), (None, Config(()))
    )


def with_known_batch(asked: Signature) -> Signature:
    """What suits a batch of one suits any, so the batch alone may be symbolic."""
    tag, shape, dtype = asked["data"]
    if not shape or type(shape[0]) is int:
        return asked
    fields = {**dict(asked.fields), "data": (tag, (1, *shape[1:]), dtype)}
    return asked.with_fields(fields.items())
