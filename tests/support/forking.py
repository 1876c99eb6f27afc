"""`python -m tests.support.forking PORT`: forks a server for each line of input.

Python's imports take most of a start, so a test that kills servers by the hundred pays for them
once. Prints each server's process id, and another line when it has ended.
"""

import os
import sys

import psycopg  # noqa: F401
import uvicorn

from tophub_server.api.app import create_app

if __name__ == "__main__":
    for _ in sys.stdin:
        if (child := os.fork()) == 0:
            uvicorn.run(create_app(), port=int(sys.argv[1]), log_level="warning")
            os._exit(0)
        print(child, flush=True)
        os.waitpid(child, 0)
        print("ended", flush=True)
