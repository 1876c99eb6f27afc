"""Rewrites of a model's graph, one to a file. Each back end lists those that it runs."""
