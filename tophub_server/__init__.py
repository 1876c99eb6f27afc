"""A database service for auto-tuned TVM schedules.

The public Python interface is `tophub_server.client` and `tophub_server.integrations`.
"""

__version__ = "0.2.0"
