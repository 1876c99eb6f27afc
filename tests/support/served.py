"""An object for children to serve. It needs only the standard library of Python 3.8."""

import ctypes
import os
import sys
import time

from tophub_server.execution.protocol import Refusal, report, running


class Counter:
    def __init__(self, total):
        self.total = total

    def add(self, amount):
        print('{"value": "printed"}', flush=True)
        self.total += amount
        return self.total

    def echo(self, value):
        return value

    def facts(self):
        return {"pid": os.getpid(), "python": sys.version_info[:2]}

    def count(self, to):
        for number in range(to):
            report({"at": number})
        return "done"

    def refuse(self):
        raise Refusal("it is too large", "too_large", size=9)

    def divide(self):
        return 1 / 0

    def hang(self):
        report("hanging")
        time.sleep(1000)

    def hoard(self):
        held = b"x" * (200 << 20)
        time.sleep(len(held))

    def crash(self, label):
        with running(label):
            ctypes.string_at(0)
