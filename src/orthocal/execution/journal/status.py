"""The result of verifying a journal, as saved with a fit and stated in its summary."""

from dataclasses import dataclass


@dataclass(frozen=True)
class JournalStatus:
    """What a calibration did with the runs that the journal already held."""

    accepted_count: int = 0  # runs attributed to the current simulator
    set_aside_count: int = 0  # runs of other simulators or versions
    was_repeated: bool = False  # whether a journalled run was repeated
    is_random: bool = False  # whether repeats of one run differed from each other
    version: str | None = None


def describe_journal_status(status: JournalStatus) -> list[str]:
    """Return a paragraph for the summary, or none if the journal was empty."""
    sentences = []
    if status.is_random:
        sentences.append("The simulator is not deterministic: repeats of one run gave different outputs.")
    if status.accepted_count:
        sentences.append(f"The journal's {status.accepted_count:,} run(s) {_describe_acceptance(status)}.")
    if status.set_aside_count:
        is_changed = status.was_repeated and not status.accepted_count
        reason = (
            "a repeated run did not reproduce its journalled outputs"
            if is_changed
            else "they belong to another simulator or version"
        )
        sentences.append(
            f"{status.set_aside_count:,} journalled run(s) were set aside, because {reason}. They remain in "
            "the journal, and are reused if that simulator is restored."
        )
    if status.is_random:
        sentences.append("Fix its random seed, or set `version` to resume without repeats.")
    return [" ".join(sentences)] if sentences else []


def _describe_acceptance(status: JournalStatus) -> str:
    if status.is_random:
        return "agree within that scatter and were accepted, but a smaller change would go undetected"
    if status.was_repeated:
        return "were verified: a repeated run gave the same outputs"
    return f"were accepted without a repeat, because version is still {status.version!r}"
