"""The order of preference among a function's schedules: tuned, ported, adapted and suggested."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tophub_server.autotvm.port.fusion import NotPortable
from tophub_server.compiler import adaptation
from tophub_server.compiler import rules as suggest
from tophub_server.core.records.keys import freeze
from tophub_server.core.targets.devices import device_of
from tophub_server.integrations.meta_schedule import porting, trials
from tophub_server.integrations.meta_schedule.question import Answer, Question
from tophub_server.integrations.meta_schedule.remote import Remote, Tuned, place

_SMALL_IMAGE = 256
"""Up to this many output positions, a port of a 3×3 convolution was measured to beat the rule."""


@dataclass(frozen=True)
class Chooser:
    remote: Remote
    ports: bool
    suggests: bool

    def choose(self, question: Question, own_trial: Any | None) -> Answer:
        tuned = self.remote.tuned(question)
        # Costs of different devices do not compete.
        is_rival = own_trial is not None and tuned.fit == "own"
        if own_trial is not None and not (
            is_rival and trials.cost(tuned.record) <= trials.cost(own_trial)
        ):
            return Answer("hit", own_trial, "this process's tuning", "own")
        if tuned.suits:
            return tuned
        self.remote.count_miss(question, tuned)
        reasons = [*tuned.reasons]
        offers = self.remote.offers(question, reasons) if self.ports else []
        chosen = Answer()
        for chosen in self._in_order(question, tuned, offers):
            reasons += chosen.reasons
            if chosen.record is not None:
                break
        reasons += _about_foreign(question, chosen, tuned, offers)
        if chosen.record is None and self.ports:
            reasons.append(
                "no AutoTVM record of this convolution ports"
                if question.convolution
                else "no convolution was recognised in it, so nothing ports"
            )
        return replace(chosen, reasons=list(dict.fromkeys(reasons)))

    def _in_order(
        self, question: Question, tuned: Tuned, offers: Sequence[porting.Offer]
    ) -> Iterator[Answer]:
        """Each is made only when those before it have come to nothing."""
        suiting = [offer for offer in offers if offer[1].fit != "foreign"]
        is_port_better = _is_port_better(question)
        if is_port_better:
            yield _ported(question, suiting)
        if self.suggests:
            yield from _adapted(question, tuned)
            yield _by_rule(question)
        if not is_port_better:
            yield _ported(question, suiting)
        yield tuned
        yield _ported(question, [offer for offer in offers if offer not in suiting])


def _is_port_better(question: Question) -> bool:
    """Than a rule. On a GPU the rule is the record's own template, with tiles nobody measured."""
    if question.convolution is None or "gpu" in question.target.keys:
        return True
    conv = question.convolution.conv
    is_small = conv.batch * math.prod(conv.output_size) <= _SMALL_IMAGE
    return is_small and conv.groups == 1 and not conv.transposed and max(conv.kernel_size) > 1


def _by_rule(question: Question) -> Answer:
    if found := suggest.suggest(question.module, question.target):
        return Answer("suggested", question.unmeasured(found.schedule), f"rule: {found.rule}")
    return Answer(reasons=["no rule fits it"])


def _ported(question: Question, offers: Sequence[porting.Offer]) -> Answer:
    if question.convolution is None:
        return Answer()
    attempt = porting.attempt(question.module, question.convolution, question.target, offers)
    reasons = [f"{stored.place}: {reason}" for stored, reason in attempt.refusals]
    if (source := attempt.source) is None:
        return Answer(reasons=reasons)
    record = question.unmeasured(attempt.schedule)
    return Answer("ported", record, source.place, source.fit, source.device, reasons)


def _adapted(question: Question, tuned: Tuned) -> Iterator[Answer]:
    for neighbour in tuned.nearby:
        record = neighbour["record"]
        described = freeze(record["described"])
        if not (described and question.described):
            continue
        if not adaptation.is_nearby(described, question.described):
            continue
        try:
            trace = record["tuning_record"][0]
            schedule = adaptation.adapt(trace, question.module, question.target)
        except NotPortable as reason:
            yield Answer(reasons=[f"{place(neighbour)} cannot be adapted: {reason}"])
        else:
            yield Answer("suggested", question.unmeasured(schedule), f"{place(neighbour)}, adapted")


def _about_foreign(
    question: Question, chosen: Answer, tuned: Tuned, offers: Sequence[porting.Offer]
) -> Iterator[str]:
    """Names a foreign record that is used, or that would have been without a suggestion."""
    found = [(tuned.source, tuned.device)] if tuned.record is not None else []
    found += [(stored.place, stored.device) for _, stored in offers if stored.fit == "foreign"]
    for source, device in found:
        ours = device_of(question.parsed_target).name
        fact = f"{source} is foreign: it was tuned for {device}, and this target is {ours}"
        if source == chosen.source:
            yield f"{fact}. It may be slower than a default"
        elif chosen.record is not None and chosen.fit != "foreign":
            yield f"{fact}. It was passed over"
