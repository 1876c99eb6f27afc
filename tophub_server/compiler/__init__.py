"""Turns a model into a library: read, rewrite, split into kernels, plan, compile, check, write."""

from tophub_server.compiler import requirements  # noqa: F401 - it checks the version of TVM
