"""`python -m tophub_server` is the `tophub` command."""

from tophub_server.cli import main

if __name__ == "__main__":
    main()
