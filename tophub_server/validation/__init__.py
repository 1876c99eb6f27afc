"""Runs records in child processes and compares them with NumPy references."""
