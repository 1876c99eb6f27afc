from tophub_server.execution.devices import TvmDevice as Machine

__all__ = ["Machine"]
