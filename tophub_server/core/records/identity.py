"""Hashes that tell when two records have the same operator, key, config or schedule."""

from tophub_server.core.operators.signatures import Signature
from tophub_server.core.records import Config, Record
from tophub_server.core.records.keys import Key, fingerprint
from tophub_server.core.targets import Target
from tophub_server.core.targets.devices import device_of


def schedule_hash(signature: int, target: Target, config: int) -> int:
    """A schedule is an operator, a device and a config, however they are spelled."""
    device = device_of(target)
    return fingerprint(signature, device.kind, device.traits, device.cores, config)


def signature_hash(signature: Signature) -> int:
    return fingerprint(signature.template, signature.fields)


def key_hash(record: Record) -> int:
    """Hashes the key as it is spelled. Format 0.1 is another spelling, even of the same key."""
    return spelling_hash(record.key, record.legacy_key is not None)


def spelling_hash(key: Key, is_legacy: bool = False) -> int:
    return fingerprint(key, int(is_legacy))


def config_hash(config: Config) -> int:
    return fingerprint(*sorted(effective_knobs(config).items()))


def effective_knobs(config: Config) -> dict[str, object]:
    """Knobs as TVM applies them: it never reads the first factor of a split."""
    return {
        name: value[1:] if kind == "sp" and type(value) is tuple else value
        for name, kind, value in config.knobs
    }
