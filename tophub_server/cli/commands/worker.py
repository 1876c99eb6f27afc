import logging.config
from typing import Annotated

import typer

from tophub_server.api.logs import logging_config
from tophub_server.core.errors import BadInput
from tophub_server.service.app import Service
from tophub_server.service.errors import Unavailable
from tophub_server.service.jobs.dispatch import be_worker
from tophub_server.service.jobs.remote import RemoteTasks
from tophub_server.service.jobs.worker import Worker
from tophub_server.service.settings import Settings, load_settings
from tophub_server.service.templates import load_registry
from tophub_server.store.database import StorageError


def worker(
    backends: Annotated[
        list[str] | None,
        typer.Option(
            "--backend", metavar="NAME", help="cpu, cuda or vta. May be repeated. Default: all."
        ),
    ] = None,
    jobs: Annotated[
        int | None, typer.Option("--jobs", "-j", min=1, max=1024, help="Default: one a core.")
    ] = None,
) -> None:
    settings = load_settings()
    settings.validation_jobs = jobs or settings.validation_jobs
    logging.config.dictConfig(logging_config(settings))
    try:
        be_worker(lambda: _worker(settings), settings, backends or ())
    except StorageError as error:
        raise BadInput(f"{error}. Check TOPHUB_DATABASE.") from None
    except Unavailable as error:
        raise BadInput(str(error)) from None


def _worker(settings: Settings) -> Worker:
    if settings.url and settings.token and "database" not in settings.model_fields_set:
        tasks = RemoteTasks(settings.url, settings.token.get_secret_value())
        return Worker(tasks, load_registry(settings.templates), settings)
    return Service(settings).worker()
