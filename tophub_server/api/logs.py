"""The server's log: lines for people in a terminal, and JSON lines anywhere else."""

import json
import logging
import sys
import time
from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote

from tophub_server.core.terminal import printable
from tophub_server.service.settings import Settings


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


class TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        text = record.getMessage()
        if (fields := getattr(record, "fields", {})).keys() >= {"method", "path", "status"}:
            took = f"{fields['seconds'] * 1e3:,.0f} ms"
            path = quote(fields["path"], safe="/@:")
            text = f"{fields['method']} {path} {fields['status']} in {took}"
        if record.levelno > logging.INFO:
            text = f"{record.levelname.lower()}: {text}"
        if record.exc_info:
            text += "\n" + self.formatException(record.exc_info)
        return f"{time.strftime('%H:%M:%S', time.localtime(record.created))}  {printable(text)}"


def is_for_people(settings: Settings) -> bool:
    return settings.log_format == "text" or (settings.log_format == "auto" and sys.stderr.isatty())


def logging_config(settings: Settings) -> dict[str, Any]:
    is_text = is_for_people(settings)
    return {
        "version": 1,
        "disable_existing_loggers": False,
        "formatters": {"own": {"()": TextFormatter if is_text else JsonFormatter}},
        "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "own"}},
        "root": {"handlers": ["stderr"], "level": "WARNING"},
        "loggers": {
            "tophub": {"level": settings.log_level.upper()},
            "uvicorn": {"level": "WARNING" if is_text else "INFO"},
        },
    }
