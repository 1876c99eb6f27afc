"""Turns a model into a library: read, rewrite, split into kernels, plan, compile, check, write."""
