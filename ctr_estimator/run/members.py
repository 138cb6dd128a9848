"""What a run's members came to, as `train` and `report` show it."""

from ctr_estimator.run.state import Published, Training
from ctr_estimator.system.console import number
from ctr_estimator.system.views import Result, Table
from model_fn.settings import Settings

NOT_SHOWN = {"output", "fused", "members", "labels"}  # of the settings


def member_results(training: Training, version: Published) -> list[Result]:
    results = []
    for name, own in training.members.items():
        if own.progress.epochs:
            results.append(
                {
                    "model": name,
                    "valid_ne": own.progress.best_valid(training.config.metric)["ne"],
                    "seconds": own.seconds,
                    "bytes": own.bytes,
                    "weight": _weight(name, version.settings),
                    "epochs": [epoch.model_dump() for epoch in own.progress.epochs],
                    "best_epoch": own.progress.best_epoch,
                    "settings": own.settings and own.settings.model_dump(exclude=NOT_SHOWN),
                }
            )
    return results


def _weight(member: str, settings: Settings | None) -> float | None:
    """Return None for a member that was dropped."""
    if settings and settings.labels:
        label, _, member = member.partition("/")
        settings = settings.labels[label]
    return settings.output.weights.get(member or "learned") if settings else None


def members_table(results: list[Result]) -> Table:
    rows = [
        (
            each["model"],
            number(each["valid_ne"]),
            f"{each['seconds']:.1f}",
            f"{each['bytes'] / 1e6:.1f}",
            "dropped" if each["weight"] is None else f"{each['weight']:.2f}",
        )
        for each in results
    ]
    is_any_dropped = any(each["weight"] is None for each in results)
    note = "A dropped member adds too little to pay for its latency." if is_any_dropped else ""
    header = ("member", "valid NE", "seconds", "MB", "weight")
    return Table("The members, and their weights in the blend", header, rows, note)
