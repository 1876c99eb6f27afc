"""The name of a function in a stored module, read as data. No part of the module is run."""

import base64
import re
from contextlib import suppress
from typing import Any

import msgspec

MAX_PARTS = 4
_NAMED = re.compile(r"(\w+\.)?(GlobalVar|S?Block)")
_UNTELLING = ("main", "root")


def function_name(workload_line: bytes) -> str | None:
    """Gives a function's name, or those of its blocks if TVM renamed it `main` to tune it."""
    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        module = base64.b64decode(msgspec.json.decode(workload_line)[1])[8:]
        nodes = msgspec.json.decode(module)["nodes"]
        named = [(kind, node) for node in nodes if _NAMED.fullmatch(kind := _kind(node))]
        names = [(kind, _name(node, nodes)) for kind, node in named]
        telling = [(kind, name) for kind, name in names if name not in _UNTELLING]
        own = [name for kind, name in telling if kind.endswith("GlobalVar")]
        parts = own[:1] or list(dict.fromkeys(name.removeprefix("T_") for _, name in telling))
        if len(parts) > MAX_PARTS:
            parts[MAX_PARTS - 1 : -1] = ["…"]
        return " + ".join(part[:60] for part in parts) or None
    return None


def _kind(node: dict[str, Any]) -> str:
    return str(node.get("type_key") or node.get("type"))


def _name(node: dict[str, Any], nodes: list[dict[str, Any]]) -> str:
    """TVM 0.19 has `attrs` and `repr_str` where today's TVM has `data`."""
    text = nodes[int((node.get("attrs") or node["data"])["name_hint"])]
    return str(text.get("repr_str") or text["data"])
