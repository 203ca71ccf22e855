"""What `opdkern eval` and `opdkern probe` print."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from opdkern.methods.informativeness import Informativeness
from opdkern.tasks.scores import Estimate, average, difference, pass_curve
from opdkern.train.measure.benchmarks import Score
from opdkern.train.measure.probe import Findings

_ABSENT = "-"
_OTHER_METRICS = {
    "eval/turns": ("Turns an episode", ".1f"),
    "eval/valid_actions": ("Valid actions", ".1%"),
    "eval/response_length": ("Tokens a response", ".1f"),
    "eval/cut_off_fraction": ("Cut off", ".1%"),
}


def score_table(scores: Sequence[Score]) -> str:
    """A column for each model."""
    columns = []
    for score in scores:
        metrics, column = score.evaluation.metrics, {"": score.model}
        column |= {name: text for name, text in score.evaluation.headline.items() if name.startswith(("avg@", "Score"))}
        if len(scores) > 1:
            gap = None if score is scores[0] else difference(score.grades, scores[0].grades)
            column["Less the first's"] = _show(gap, "+.1%")
        column |= {f"pass@{k}": estimate.show() for k, estimate in pass_curve(score.grades).items()}
        column |= {label: f"{metrics[key]:{form}}" for key, (label, form) in _OTHER_METRICS.items() if key in metrics}
        if any(other.evaluation.metrics["eval/ungraded"] for other in scores):
            column["Without a grade"] = str(metrics["eval/ungraded"])
        columns.append(column)
    labels = dict.fromkeys(label for column in columns for label in column)
    return _aligned([[label, *(column.get(label, _ABSENT) for column in columns)] for label in labels])


def summary_table(benchmarks: Sequence[tuple[str, Sequence[Score]]]) -> str:
    """Each model's average on each benchmark, and the mean of those."""
    rows = [["", *(name for name, _ in benchmarks), "Mean"]]
    averages: list[Mapping[str, Estimate | None]] = [
        {s.model: average(s.grades) for s in each} for _, each in benchmarks
    ]
    for model in dict.fromkeys(model for each in averages for model in each):
        row = [each.get(model) for each in averages]
        mean = f"{fmean(estimate.value for estimate in row if estimate):.1%}" if all(row) else _ABSENT
        rows.append([model, *(_show(estimate, ".1%") for estimate in row), mean])
    return _aligned(rows)


def probe_table(findings: Findings) -> str:
    rows = [["Teacher", "Informativeness", "Within a problem", "KL", "At the stop token"]]
    for each in findings.candidates:
        stop = _ABSENT if each.stop_advantage is None else f"{each.stop_advantage:+.2f}"
        signals = (_show(estimate, "+.3f") for estimate in (each.informativeness.estimate, each.within_prompts))
        rows.append([each.teacher, *signals, f"{each.kl:.3f}", stop])
    student = "; ".join(f"{name}: {value}" for name, value in findings.student.headline.items())
    notes = [f"{each.teacher} {note}" for each in findings.candidates for note in each.notes]
    notes += [f"{teacher} cannot teach it: {cause}." for teacher, cause in findings.refused.items()]
    return "\n".join([student, "", _aligned(rows), "", *_verdict(findings), *notes])


def _verdict(findings: Findings) -> list[str]:
    best = findings.candidates[0]
    counts = f"{best.informativeness.right} right and {best.informativeness.wrong} wrong responses"
    if "eval/ungraded" not in findings.student.metrics:
        return ["Ranked by KL alone. For informativeness, pass --grader.kind."]
    if best.informativeness.value is None:
        return [f"Ranked by KL alone: informativeness needs both kinds, and there are {counts}."]
    lines = [f"Ranked by informativeness, over {counts}."]
    for each in findings.candidates:
        if sign := _clear_sign(each.informativeness):
            lines.append(f"{each.teacher} favours the student's {'right' if sign > 0 else 'wrong'} answers.")
    if len(lines) == 1:
        lines.append("No teacher is two standard errors from zero: raise eval.prompts or eval.samples to learn more.")
    if findings.lead and not _clear_sign(findings.lead):
        lines.append(f"The first two differ by {_show(findings.lead.estimate, '.3f')}, which may be chance.")
    return lines


def _clear_sign(measured: Informativeness) -> int:
    """0 within two standard errors of zero."""
    if measured.value is None or measured.standard_error is None or abs(measured.value) <= 2 * measured.standard_error:
        return 0
    return 1 if measured.value > 0 else -1


def _show(estimate: Estimate | None, form: str) -> str:
    return estimate.show(form) if estimate else _ABSENT


def _aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
