"""Reads a model's file into a Relax module."""
