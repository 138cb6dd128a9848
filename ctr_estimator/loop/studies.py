"""The experiments of He et al., "Practical Lessons from Predicting Clicks on Ads at Facebook"
(ADKDD 2014), on the user's own log. Each plans its trials; `findings` measures and shows them."""

from collections.abc import Iterator, Sequence

from ctr_estimator.defaults import RATES
from ctr_estimator.loop import held_out, periods, sampling
from ctr_estimator.loop.bench import Bench
from ctr_estimator.loop.findings import Findings, Panel, Point
from ctr_estimator.loop.importance import affordable, permutation_importance
from ctr_estimator.loop.probe import Probe
from feature_builder.errors import InputError

SCHEMES = ("per-coordinate", "per-weight-sqrt", "per-weight", "global", "constant")
_PAST_THE_BEST = 1.05  # times a scheme's lowest NE


def freshness(bench: Bench, count: int) -> Findings:
    """Train on each period alone, and score them all on the last: only their age differs."""
    if bench.is_synthetic:
        bench.console.say("No --data: using a synthetic ad log that drifts.")
        log = periods.write_drifting_log(bench.folder / "synthetic", count)
        bench.config = bench.config.replace(data=log)
    elif not bench.config.time:
        bench.console.say("No --time: the order of the rows stands in for time.")
    *earlier, last = periods.windows(bench.config, count)
    points = [
        Point("", age, f"age-{age}", {"window": window})
        for age, window in enumerate(reversed(earlier), start=1)
    ]
    panel = Panel("Freshness", f"age, in periods of 1/{len(earlier) + 1} of the log", points)
    return Findings.of(bench, [panel], points[0], periods.rows_in(bench.config, last))


def learning_rate(bench: Bench, scales: Sequence[float]) -> Findings:
    """The paper's rates suit its features and one row a step, so try multiples of each too."""
    first = _scaled(SCHEMES[0], scales[0])
    bench.train(first.trial, **first.changes)  # a bad log ends the study here
    points = [point for scheme in SCHEMES for point in _climb(bench, scheme, scales)]
    panel = Panel(
        "Learning-rate schemes", "multiple of the paper's rate", points, log_x=True, worst_shown=25
    )
    return Findings.of(bench, [panel], reference=None)


def trees(bench: Bench, counts: Sequence[int], leaves: Sequence[int]) -> Findings:
    from feature_builder.boosting import checked_parameters  # LightGBM is slow to import

    def grown(forest: bool = False, **parameters: int) -> dict:
        lightgbm = checked_parameters(bench.config.lightgbm) | parameters
        # Trials would choose other leaves and rates at each point of a curve.
        return {"model": "gbdt", "forest": forest, "lightgbm": lightgbm, "trials": False}

    stack = [Point(model, None, model, {"model": model}) for model in ("gbdt", "lr", "gbdt_lr")]
    by_count = [
        Point(
            kind,
            n,
            f"{kind}-{n}",
            grown(kind == "forest", num_iterations=n, early_stopping_round=0),
        )
        for kind in ("boosting", "forest")
        for n in counts
    ]
    by_size = [Point("boosting", n, f"leaves-{n}", grown(num_leaves=n)) for n in leaves]
    panels = [
        Panel("Trees and LR, apart and stacked", "", stack),
        Panel("Number of trees", "trees", by_count, log_x=True),
        Panel("Size of trees", "leaves", by_size, log_x=True),
    ]
    return Findings.of(bench, panels, reference=stack[0])


def features(bench: Bench, counts: Sequence[int] | None) -> Findings:
    """Rank the columns on validation rows, then train anew on the first few alone."""
    whole = bench.train("all")
    with Probe(whole.trained()) as probe, bench.console.progress("shuffling columns") as advance:
        sample = sampling.draw(probe, held_out.of_run(probe.trained, bench.quiet, use_test=False))
        importance = permutation_importance(probe, affordable(probe, sample), advance)
    ranked = [entry["field"] for entry in importance]
    counts = [k for k in counts or (2**n for n in range(20)) if k < len(ranked)]
    if not counts:
        raise InputError(f"nothing is left out: the model has only {len(ranked)} columns.")
    points = [Point("", k, f"top-{k}", _only(probe, ranked[:k])) for k in counts]
    points.append(Point("", len(ranked), "all", {}))
    panel = Panel("The most important columns alone", "columns", points, log_x=True)
    return Findings.of(bench, [panel], reference=points[-1], importance=importance)


def sample_rates(bench: Bench, uniform: Sequence[float], negative: Sequence[float]) -> Findings:
    def points(kind: str, key: str, rates: Sequence[float]) -> list[Point]:
        thinned = [Point(kind, rate, f"{kind}-{rate:g}", {key: rate}) for rate in rates if rate < 1]
        return [*thinned, Point(kind, 1, "all", {})]

    everything = points("uniform", "sample_rate", uniform)
    panels = [
        Panel("Uniform sampling", "share of rows kept", everything, log_x=True),
        Panel(
            "Negative down-sampling",
            "share of non-clicks kept",
            points("negative", "negative_rate", negative),
            log_x=True,
        ),
    ]
    return Findings.of(bench, panels, reference=everything[-1])


def _scaled(scheme: str, scale: float) -> Point:
    changes = {"optimizer": scheme, "learning_rate": RATES[scheme] * scale}
    return Point(scheme, scale, f"{scheme}-{scale:g}", changes)


def _climb(bench: Bench, scheme: str, scales: Sequence[float]) -> Iterator[Point]:
    """Raise the rate until it is well past its best: higher ones only diverge."""
    nes: dict[float, float] = {}
    for scale in scales:
        point = _scaled(scheme, scale)
        if not (outcome := bench.attempt(point.trial, **point.changes)):
            break
        yield point
        nes[scale] = outcome.valid_ne
        if outcome.valid_ne > _PAST_THE_BEST * min(nes.values()):
            break
    if len(nes) > 1 and (best := min(nes, key=nes.__getitem__)) in (scales[0], scales[-1]):
        bench.console.warn(
            f"{scheme} does best at {best:g}, the end of --scales. It may do better beyond."
        )


def _only(probe: Probe, columns: list[str]) -> dict:
    """Return the options that keep these columns, and the crosses that need no other."""
    fields = {field.name for field in probe.schema.fields if {*field.sources} <= {*columns}}
    wishes = probe.trained.run.state.config.features
    kept = {name: each for name, each in wishes.items() if {*(each.cross or ())} <= fields}
    return {"columns": sorted(columns), "features": kept}
