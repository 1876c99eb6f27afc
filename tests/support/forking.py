"""Starts `tophub` by forking an interpreter that has made the command's imports already.

Imports take most of a short run, and the tests start the command hundreds of times. Each run is
still a process of its own, with its own arguments, environment, folder, signals and exit.
"""

import gc
import json
import os
import select
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from importlib import import_module
from pathlib import Path

_LATE_IMPORTS = {
    "build": ["tophub_server.cli.building"],
    "port": ["tophub_server.autotvm.port.offline"],
    "serve": ["psycopg", "uvloop"],
}
"""What a command imports only once it runs."""


class Forked:
    """The part of `subprocess.Popen` that the tests use."""

    def __init__(self, reports):
        self._reports, self.returncode = reports, None
        self.pid = int(reports.readline())

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def wait(self, timeout=None):
        if self.returncode is None:
            if not select.select([self._reports], [], [], timeout)[0]:
                raise subprocess.TimeoutExpired("tophub", timeout)
            with self._reports:
                self.returncode = int(self._reports.readline())
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


class Parent:
    """An interpreter that has imported one command under `environment`, and forks for each run."""

    def __init__(self, command, environment):
        self.environment = environment
        self._requests, theirs = socket.socketpair()
        with theirs:
            program = [sys.executable, "-P", __file__, command]
            self._process = subprocess.Popen(program, env=environment, stdin=theirs)

    def fork(self, arguments, env, cwd, stdout, stderr):
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                handed = [theirs.fileno(), stdout.fileno(), stderr.fileno()]
                socket.send_fds(self._requests, [b"."], handed)
            request = [arguments, env, str(cwd or Path.cwd())]
            ours.sendall(json.dumps(request).encode())
            ours.shutdown(socket.SHUT_WR)
            return Forked(ours.makefile("rb", buffering=0))

    def close(self):
        self._requests.close()
        self._process.wait()


class Parents:
    """One parent for each command, so that a run has no module that only another imports."""

    def __init__(self):
        self._parents, self._lock = {}, threading.Lock()

    def fork(self, arguments, env, **how):
        # The interpreter and the libraries read their variables as they load.
        loading = {k: v for k, v in env.items() if not k.startswith(("TOPHUB_", "PYTEST_"))}
        command = arguments[0]
        with self._lock:
            if command in self._parents and self._parents[command].environment != loading:
                self._parents.pop(command).close()
            if command not in self._parents:
                self._parents[command] = Parent(command, loading)
            return self._parents[command].fork(arguments, env, **how)

    def close(self):
        for parent in self._parents.values():
            parent.close()


def _wait_for_requests():
    """Returns in each forked process, with its request's socket and its output streams."""
    with socket.socket(fileno=os.dup(0)) as requests:
        while handed := socket.recv_fds(requests, 1, 3)[1]:
            if os.fork() == 0:
                return handed
            for descriptor in handed:
                os.close(descriptor)
            with suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass
    os._exit(0)


def _become_the_command(channel, stdout, stderr):
    """Forks again, since only a parent can learn a process's exit status."""
    with os.fdopen(channel, "r+b", buffering=0) as caller:
        arguments, environment, folder = json.load(caller)
        if child := os.fork():
            with suppress(BrokenPipeError):
                caller.write(b"%d\n" % child)
                caller.write(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
            os._exit(0)
    for stream, descriptor in enumerate([os.open(os.devnull, os.O_RDONLY), stdout, stderr]):
        os.dup2(descriptor, stream)
        os.close(descriptor)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = ["tophub", *arguments]


if __name__ == "__main__":
    from tophub_server import cli

    cli.keep_torch_from_tvm()
    cli._load(sys.argv[1])
    for name in _LATE_IMPORTS.get(sys.argv[1], ()):
        with suppress(ImportError):
            import_module(name)
    gc.freeze()
    _become_the_command(*_wait_for_requests())
    cli.main()
