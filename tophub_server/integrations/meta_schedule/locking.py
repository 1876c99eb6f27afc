"""What a lock file holds for a function: a suggestion's config, or else the hash of a trace."""

from contextlib import suppress
from dataclasses import replace

from tophub_server.client.files import digest
from tophub_server.client.lock_file import LockFile
from tophub_server.compiler import rules as suggest
from tophub_server.compiler import traces
from tophub_server.integrations.meta_schedule.question import Answer, Question


def hold(lock: LockFile, name: str, question: Question, answer: Answer) -> Answer:
    """The answer that the lock file holds this function to; `answer` becomes it, if it is new."""
    given = _essence(answer)
    held = lock.answers(question.target_text).setdefault(question.hash, given)
    if held == given:
        return answer
    if isinstance(held, dict) and answer.status == "suggested":
        # A later release may pick another config, and can still apply this one.
        with suppress(KeyError, TypeError):
            config = suggest.Config.from_json(held)
            if kept := suggest.refit(question.module, question.target, config):
                record = question.unmeasured(kept.schedule)
                return replace(answer, record=record, source=f"lock file: {kept.rule}")
    change = f"{name} no longer gets the same schedule"
    raise lock.error(". ".join([change, *(reason.rstrip(".") for reason in answer.reasons)]))


def _essence(answer: Answer) -> object:
    if answer.record is None:
        return None
    trace = traces.to_json(answer.record.trace)
    config = suggest.config_of(trace) if answer.status == "suggested" else None
    return config.to_json() if config else digest(trace)
