"""A question that missed, as the miss list keeps it."""

from collections.abc import Sequence
from hashlib import blake2b
from math import prod

from tophub_server.core.matching.pick import Query
from tophub_server.core.records.keys import Key, is_tensor, plain
from tophub_server.core.records.traits import traits_of
from tophub_server.core.registry import Registry
from tophub_server.store.misses import MissedQuestion

_MOST_OPERATIONS = 10**18


def weight_of(key: Key, described: Key | None, registry: Registry) -> tuple[float, str | None]:
    """The operations of one call, and the hash of the function that tuning it would need.

    An operator whose definition is not known is taken to touch each of its elements once.
    """
    signature = registry.signature(described or key)
    shapes = (value[1] for _, value in signature.fields if is_tensor(value))
    elements = sum(prod(n for n in shape[:8] if type(n) is int and n > 0) for shape in shapes)
    operations = min(registry.operation_count(signature) or elements or 1, _MOST_OPERATIONS)
    has_function = traits_of(key[0]).is_program and len(key) > 1
    return float(operations), str(key[1])[:40] if has_function else None


def question(
    query: Query,
    packages: Sequence[str],
    skipped: Sequence[int],
    calls: int,
    name: str | None,
    registry: Registry,
) -> MissedQuestion:
    """Questions that could get different answers are different entries."""
    names = tuple(source.partition("@")[0] for source in packages)
    strictness = (query.same_model, query.prefer, tuple(sorted(skipped)))
    identity = (query.key, query.target.identity, names)
    operations, function_hash = weight_of(query.key, query.described, registry)
    asked = {
        "target": query.target.text,
        "workload": query.key,
        "described": query.described,
        **({"function": query.function} if query.function else {}),
        "packages": names,
        "same_model": query.same_model,
        "prefer": query.prefer,
        "skipped": skipped,
        "tvm_version": query.tvm_version,
        "calls": calls,
        "name": name,
    }
    miss_id = _id_of((*identity, *(strictness if strictness != (False, "tvm", ()) else ())))
    return MissedQuestion(miss_id, asked, operations * calls, function_hash)


def _id_of(identity: tuple[object, ...]) -> int:
    """Gives a miss's id. Ids are stored and shown, so they stay as the first release had them."""
    digest = blake2b(ascii(plain(identity)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)
