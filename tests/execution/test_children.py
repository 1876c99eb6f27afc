from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import numpy as np
import pytest

from tests.support.validating import is_gone
from tophub_server.execution.children import (
    CannotStart,
    Child,
    ChildLost,
    Limits,
    Raised,
    Stopped,
    TimedOut,
)
from tophub_server.execution.protocol import Refusal

ROOT = Path(__file__).parents[2]


def counter(**options):
    return Child(
        "served:Counter", 10, environment={"PYTHONPATH": f"{ROOT}/tests/support"}, **options
    )


@pytest.fixture
def child():
    with counter() as started:
        yield started


def test_a_child_keeps_its_object_between_calls_and_ends_with_its_block():
    with counter() as child:
        assert [child.call("add", amount=n) for n in (1, 2)] == [11, 13]
        pid = child.call("facts")["pid"]
    assert is_gone(pid)


def test_a_module_serves_its_functions():
    with Child("textwrap") as child:
        assert child.call("indent", text="a", prefix="> ") == "> a"


def test_values_larger_than_a_pipe_and_numpys_numbers_travel_whole(child):
    text = "é\n" * 500_000
    assert child.call("echo", value=[text, np.arange(2), np.int8(3)]) == [text, [0, 1], 3]


def test_progress_arrives_in_order_before_the_value(child):
    seen = []
    assert child.call("count", to=3, on_progress=seen.append) == "done"
    assert seen == [{"at": 0}, {"at": 1}, {"at": 2}]


def test_a_refusal_and_an_exception_are_told_apart_and_the_child_lives_on(child):
    child.call("add", amount=1)
    with pytest.raises(Refusal, match=r"^it is too large$") as refusal:
        child.call("refuse")
    assert (refusal.value.code, refusal.value.fields) == ("too_large", {"size": 9})
    with pytest.raises(Raised, match="division by zero") as raised:
        child.call("divide")
    assert raised.value.fields["exception"] == "ZeroDivisionError"
    assert child.call("add", amount=1) == 12


@pytest.mark.parametrize(
    ("method", "limits", "kind", "code"),
    [
        ("hang", Limits(seconds=0.1), TimedOut, "time_limit"),
        ("hoard", Limits(memory_mib=100), ChildLost, "memory_limit"),
    ],
)
def test_a_child_past_a_limit_is_ended_and_a_new_one_follows(child, method, limits, kind, code):
    pid = child.call("facts")["pid"]
    with pytest.raises(kind) as lost:
        child.call(method, limits=limits)
    assert (lost.value.code, lost.value.culprit, is_gone(pid)) == (code, None, True)
    assert child.call("add", amount=1) == 11


@pytest.mark.parametrize("label", ["kernel", None])
def test_a_crash_is_blamed_on_a_kernel_only_if_one_was_running(child, label):
    with pytest.raises(ChildLost) as lost:
        child.call("crash", label=label)
    assert (lost.value.culprit, lost.value.fields) == (label, {"cause": "SIGSEGV"})


def test_an_interrupted_call_leaves_no_reply_for_the_next(child):
    def interrupt(progress):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        child.call("count", to=1, on_progress=interrupt)
    assert child.call("echo", value=1) == 1


def test_another_thread_cancels_the_call_in_hand_and_all_later_ones(child):
    hanging = Event()
    with ThreadPoolExecutor() as threads:
        call = threads.submit(child.call, "hang", on_progress=lambda _: hanging.set())
        hanging.wait(60)
        child.cancel()
        assert isinstance(call.exception(), Stopped)
    with pytest.raises(Stopped):
        child.call("facts")


def test_a_missing_interpreter_and_a_missing_module_are_named():
    with pytest.raises(CannotStart, match="/no/such/python"):
        counter(python="/no/such/python").start()
    with Child("no_such_module") as child, pytest.raises(Raised, match="no_such_module"):
        child.start()


def test_python_3_8_serves_without_this_package_installed(old_python):
    with counter(python=str(old_python)) as child:
        assert child.call("facts")["python"] == [3, 8]
        with pytest.raises(Refusal):
            child.call("refuse")
