"""Whether the test rows can show a model's recall."""

from edcap_dist.core.values import counted
from edcap_dist.report.verdict import named
from edcap_dist.store.inputs import ReportInputs


def recall_flaw(inputs: ReportInputs) -> str | None:
    """Why the test rows do not give the held-out recall of every class, and what to do about it."""
    held_out = inputs.held_out
    if held_out is None or not any(by_class := held_out.counts["test_rows"]):
        return "There are no test rows of any class. Give some: test=(X, y), or --test."
    if held_out.copies or held_out.fingerprint == inputs.data_fingerprint:
        return (
            f"{held_out.copies or held_out.rows:,} of {counted(held_out.rows, 'test row')} are training rows too,"
            " more than the table's own repeats explain, so this recall is not held-out."
            " Test on rows that were set aside before training."
        )
    if lacking := [label for label, rows in zip(inputs.classes, by_class, strict=True) if not rows]:
        return (
            f"No test row has {named(lacking)}, so this recall would not notice a model that rejects them all."
            " Give test rows of every class, as a stratified split does."
        )
    return None
