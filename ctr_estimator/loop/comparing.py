"""`compare`: several models on one split."""

from collections.abc import Sequence

from ctr_estimator.console import number
from ctr_estimator.loop.bench import Bench, Result, size_on_disk
from ctr_estimator.loop.views import Bars, Table

FILE = "compare.json"


def compare(bench: Bench, models: Sequence[str]) -> Result:
    """Rank on validation rows, so that the test rows judge a choice they had no part in."""
    attempts = (bench.attempt(model, in_full=True, model=model) for model in models[1:])
    outcomes = [bench.train(models[0], in_full=True, model=models[0]), *filter(None, attempts)]
    outcomes.sort(key=lambda outcome: outcome.valid_ne)
    _, judged = bench.judge(outcomes, reference=outcomes[0])
    ranked = [
        {
            "model": outcome.name,
            "valid": outcome.run.finished_model().valid,
            "test": outcome.run.state.test if bench.config.test else None,
            "ne_difference": judged[outcome.name].difference,
            "interval": judged[outcome.name].interval,
            "seconds": outcome.seconds,
            "bytes": size_on_disk(outcome.run.path / outcome.run.finished_model().export),
            "model_dir": str(outcome.run.path),
        }
        for outcome in outcomes
    ]
    part = "test" if bench.config.test else "valid"
    return bench.save(FILE, {"best": outcomes[0].name, "reported_on": part, "models": ranked})


def table(result: Result) -> Table:
    part = result["reported_on"]
    parts = dict.fromkeys(("valid", part))
    rows = [
        (
            entry["model"],
            *(number(entry[each]["ne"]) for each in parts),
            "best" if entry["model"] == result["best"] else f"{entry['ne_difference']:+.4f}",
            "{:+.4f} to {:+.4f}".format(*entry["interval"]) * (entry["model"] != result["best"]),
            *(number(entry[part][key]) for key in ("auc", "pr_auc")),
            number(entry[part]["calibration"], 3),
            f"{entry['seconds']:.1f}",
            f"{entry['bytes'] / 1e6:.1f}",
        )
        for entry in result["models"]
    ]
    header = ["model", *(f"{each} NE" for each in parts), "difference", "95% interval"]
    header += ["AUC", "PR AUC", "calibration", "seconds", "MB"]
    where = "synthetic " * result["synthetic"] + ("test" if part == "test" else "validation")
    title = "Ranked on validation rows, and measured" if part == "test" else "Ranked and measured"
    title += f" on {where} rows"
    return Table(title, header, rows, "An interval that holds 0 does not tell two models apart.")


def chart(result: Result) -> Bars:
    models = result["models"]
    lower, upper = zip(*(entry["interval"] for entry in models), strict=True)
    return Bars(
        f"NE above {result['best']}",
        f"{result['reported_on']} NE difference, with its 95% interval",
        [entry["model"] for entry in models],
        [entry["ne_difference"] for entry in models],
        (lower, upper),
    )
