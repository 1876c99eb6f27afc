"""Inputs that once stalled a server or filled its memory, for tests and benchmarks."""

import base64
import json
import random
import socket
import zlib

from tests.support import databases
from tests.support.pages import entry_of
from tests.support.trials import tensor, transposed, trial
from tophub_server.core.verdicts import Verdict
from tophub_server.store import verdicts


def request(path, body=None, method=None):
    """As bytes, with no token."""
    method = method or ("GET" if body is None else "POST")
    body = b"" if body is None else json.dumps(body).encode()
    head = f"{method} {path} HTTP/1.1\r\nHost: load\r\nContent-Length: {len(body)}"
    return head.encode() + b"\r\n\r\n" + body


def send(port, message):
    """The open connection, from which nothing has been read."""
    connection = socket.create_connection(("127.0.0.1", port), timeout=300)
    connection.sendall(message)
    return connection


def long_workload(characters, number=0, template="custom.cuda"):
    """Its compact JSON has exactly that many characters."""
    head = [template, number, tensor(1, 2)]
    room = characters - len(json.dumps(head, separators=(",", ":")))
    return [*head, *[1] * (room // 2 - 1), 1 + 9 * (room % 2)]


def warnings(workloads, target="cuda"):
    """What TVM prints when it misses them."""
    lines = (f"Cannot find config for target={target}, workload={tuple(w)}" for w in workloads)
    return "\n".join(lines)


def why_link(text):
    packed = base64.urlsafe_b64encode(zlib.compress(text.encode(), 9)).decode().rstrip("=")
    return f"/why?packed={packed}"


def many_targets(count):
    """One key, tuned on that many devices."""
    return b"".join(trial(transposed(), 1 + n, f"llvm -model=board{n}") for n in range(count))


def large_database(megabytes, functions):
    """A MetaSchedule database with half its bytes in modules and half in traces."""
    chance, each = random.Random(0), megabytes * 10**6 // functions // 2
    for number in range(functions):
        module = chance.randbytes(each * 3 // 4)
        encoded = base64.b64encode(len(module).to_bytes(8, "little") + module).decode()
        yield json.dumps([str(number), encoded]).encode() + b"\n"
    for number in range(functions):
        yield databases.trial(number, block=chance.randbytes(each // 2).hex())


def add_bad_verdicts(connection, count, scope=None):
    """About schedules that no other input here has."""
    wrong = Verdict("wrong_result", "host", "4 of 8 outputs differ", engine="legacy")
    lines = (trial(transposed(8, batch=2 + n)) for n in range(count))
    verdicts.add(connection, [(entry_of(line), wrong) for line in lines], scope)
