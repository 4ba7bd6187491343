"""One model's labels for a whole table: calibrating them, counting them, and checking them against known ones."""

import logging
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator

from inferq_shared.errors import InferqError
from inferq_shared.protocol.jobs import Json
from inferq_shared.tables.table import Table, folded
from inferq_shared.tables.template import cell_text, choice_of_columns, find_column

log = logging.getLogger(__name__)

_NEARLY_ALL = 0.9
_FEWEST_ROWS_TO_JUDGE = 5
_SHOWN_LABELS = 20
_SHOWN_CONFUSIONS = 10


def read_gold(
    table: Table, name: str, indexes: Iterable[int], labels: list[str], prompted: list[int]
) -> dict[int, str]:
    """The right label of each of these rows that has one. `prompted` are the columns that the model reads."""
    if (column := find_column(table, name)) is None:
        raise InferqError(f"--gold: there is no column {name!r}. {choice_of_columns(table)}")
    if column in prompted:
        raise InferqError(f"--gold: the prompt shows the model the column {name!r}, which holds the answers.")
    spellings = {folded(label): label for label in labels} | {label: label for label in labels}
    gold, unknown = {}, Counter[str]()
    for index in indexes:
        # A data frame turns whole numbers into floats if some are missing.
        forms = (text := cell_text(table, index, column)), folded(text), text.removesuffix(".0")
        if label := next(filter(None, map(spellings.get, forms)), None):
            gold[index] = label
        elif text:
            unknown[text] += 1
    examples = ", ".join(repr(text[:40]) for text, _ in unknown.most_common(5)) or "nothing"
    if not gold:
        raise InferqError(f"--gold: the column {name!r} holds none of the choices in these rows. It has {examples}.")
    if unknown:
        log.warning(f"--gold leaves out {unknown.total():,} rows whose value is not a choice, such as {examples}.")
    return gold


class Labels:
    def __init__(self, names: list[str]) -> None:
        self._names = names
        # By row index.
        self._given: dict[int, str] = {}
        self._uncalibrated: dict[int, str] | None = None
        self._probabilities = array("d")

    def add(self, index: int, label: str, probabilities: Iterable[float] = ()) -> None:
        self._given[index] = label
        self._probabilities.extend(probabilities)

    def calibrate(self) -> Iterator[tuple[int, str, dict[str, float]]]:
        """Each row's index, with its new label and probabilities."""
        import numpy as np

        from inferq_shared.tables.calibration import MIN_ROWS_A_LABEL, calibrated

        if len(self._given) < (fewest := MIN_ROWS_A_LABEL * len(self._names)):
            log.warning(f"--calibrate needs at least {fewest:,} answered rows, so the labels are left as they are.")
            return
        self._uncalibrated = dict(self._given)
        rows = calibrated(np.array(self._probabilities).reshape(len(self._given), -1))
        for index, row in zip(self._uncalibrated, rows, strict=True):
            self._given[index] = label = self._names[row.argmax()]
            yield index, label, dict(zip(self._names, row.tolist(), strict=True))

    def report(self, gold: dict[int, str] | None) -> Json:
        counts = Counter(self._given.values())
        report: Json = {"counts": {name: counts[name] for name in self._names}}
        if gold and (pairs := Counter((gold[i], label) for i, label in self._given.items() if i in gold)):
            report |= {"checked": pairs.total(), "accuracy": _accuracy(self._given, gold)}
            if self._uncalibrated:
                report["uncalibrated_accuracy"] = _accuracy(self._uncalibrated, gold)
            mistakes = [(pair, count) for pair, count in pairs.most_common() if pair[0] != pair[1]]
            report["confusions"] = [{"gold": right, "answer": given, "rows": n} for (right, given), n in mistakes]
        return report


def describe(report: Json, whose: str) -> Iterator[str]:
    """A report as lines of text. `whose` names the model, if there are several."""
    counts = Counter[str](report["counts"])
    if not counts.total():
        return
    commonest = counts.most_common(_SHOWN_LABELS)
    more = f", and {len(counts) - len(commonest)} rarer ones" if len(counts) > len(commonest) else ""
    yield f"Labels{whose}: {', '.join(f'{label} {count:,}' for label, count in commonest)}{more}."
    label, count = commonest[0]
    if counts.total() >= _FEWEST_ROWS_TO_JUDGE and count >= _NEARLY_ALL * counts.total():
        yield f"Nearly all rows got {label!r}. If that is wrong, try --calibrate, another prompt or a larger model."
    if "accuracy" in report:
        before = report.get("uncalibrated_accuracy")
        without = "" if before is None else f", and {before:.1%} without --calibrate"
        yield f"Accuracy{whose}: {report['accuracy']:.1%} of {report['checked']:,} rows{without}."
        for mistake in report["confusions"][:_SHOWN_CONFUSIONS]:
            yield f"  {mistake['gold']} was taken for {mistake['answer']}: {mistake['rows']:,}"


def _accuracy(given: dict[int, str], gold: dict[int, str]) -> float:
    checked = [label == gold[index] for index, label in given.items() if index in gold]
    return sum(checked) / len(checked)
