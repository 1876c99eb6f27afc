"""What the core needs to know about a log format. Each format declares its own, in `formats`."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Traits:
    title: str
    """The format's name in messages."""
    hashed: bool = False
    """Keys are `(format, hash, ...)`. They name no template, and have one spelling."""
    shapes_in_key: bool = False
    """A hashed key goes on with the shapes. Otherwise a description beside it holds them."""
    is_program: bool = False
    """A record refers to the function that it schedules, so validating it runs the user's code."""
    ignores_target: bool = False
    """TVM's own lookup never reads a record's target."""
    numbers_errors: bool = True
    """A failed trial has the number of its error."""
    is_mendable: bool = False
    """The format's keys are hashed, but the rest of a record can be rewritten for a release."""
    comment_marks: tuple[bytes, ...] = ()
    """TVM's loader skips the lines that start so."""
    takes_any_line_ending: bool = False
    """TVM's loader reads a lone CR as the end of a line."""
    tuning: str = ""
    """Python that tunes `mod` with `params` for `target`, in `trials` trials, into `tuned.log`."""
    context: str = ""
    """The call that applies a log to a build. Without one, `tuning` is plain advice."""
    release: tuple[int, int] = (0, 19)
    """The TVM release for which a log is judged, unless another is named."""
    renamed_instructions: dict[str, tuple[str, str]] = field(default_factory=dict)
    """For each old name of a trace's instruction: the new name, and the release that brought it."""


TEMPLATE_TRAITS = Traits(
    "AutoTVM",
    comment_marks=(b"#",),
    takes_any_line_ending=True,
    tuning="for task in autotvm.task.extract_from_program(mod, params, target): "
    'autotvm.tuner.RandomTuner(task).tune(trials, autotvm.measure_option("local", "local"), '
    'callbacks=[autotvm.callback.log_to_file("tuned.log")])',
    context="autotvm.apply_history_best",
)
"""The traits of records whose keys name a template of the registry."""

DECLARED: dict[str, Traits] = {}


def traits_of(name: object) -> Traits:
    """Finds traits by the name of a format, or by the first element of a key."""
    return DECLARED.get(name, TEMPLATE_TRAITS) if isinstance(name, str) else TEMPLATE_TRAITS
