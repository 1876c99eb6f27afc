"""Stored workloads, as TVM writes them and as they can be damaged."""

import base64
import json

import tvm

from tophub_server.core.functions.graphs import function_in
from tophub_server.core.functions.outlines import outline_of


def outline(module):
    return outline_of(function_in(tvm.ir.save_json(module)))


def workloads_in(folder):
    return [*map(json.loads, (folder / "database_workload.json").read_text().splitlines())]


def text_of(encoded):
    return base64.b64decode(encoded)[8:].decode()


def encoded(text):
    return base64.b64encode(len(text.encode()).to_bytes(8, "little") + text.encode()).decode()


def edited(log, edit, rehash=lambda old: old):
    """A database, with `edit` applied to the JSON text of each module."""

    def line(parts):
        is_workload = isinstance(parts[0], str)
        return [rehash(parts[0]), encoded(edit(text_of(parts[1])))] if is_workload else parts

    return "".join(json.dumps(line(json.loads(each))) + "\n" for each in log.splitlines()).encode()


def as_of_release(log, version):
    """The same database, with the other hashes and the version of another release."""
    return edited(log, lambda text: text.replace(tvm.__version__, version), lambda old: old[:-1])
