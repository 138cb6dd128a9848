"""`explain`: what a model has learned, and why it gave one row its score."""

import pkgutil

from ctr_estimator.explain import TOP
from ctr_estimator.explain.importance import affordable, needs_raw_rows, permutation_importance
from ctr_estimator.explain.pairs import strongest_pairs
from ctr_estimator.explain.sampling import Sample
from ctr_estimator.scoring.scorer import Scorer
from ctr_estimator.system.console import Console
from ctr_estimator.system.views import Bars, Chart, HeatMap, Lines, Result, Series, Table

_LONGEST_VALUE = 24


def explain_model(scorer: Scorer, sample: Sample, console: Console, top: int = TOP) -> Result:
    sample = affordable(scorer, sample)
    result: Result = {"model": scorer.model.name, "on": sample.description, "rows": sample.size}
    result |= dict.fromkeys(("importance", "split_gain", "pairs", "field_weights"))
    console.warn_each(scorer.notes.drain())
    if sample.raw or not needs_raw_rows(scorer):
        with console.progress("shuffling columns") as advance:
            result["importance"] = permutation_importance(scorer, sample, advance)
    else:
        console.warn("the run's logs are gone, and this model's importance needs one. Pass --data.")
    models = scorer.version.models
    if forest := models[0].model.schema.forest:
        from feature_builder.trees.attribution import split_gain

        result["split_gain"] = split_gain(forest, models[0].lightgbm_file)
    if paired := [own for own in models if own.model.spec.pair_term]:
        result["pairs"] = strongest_pairs(paired[0], sample.rows, top)
    if weights_of := models[0].model.spec.field_weights:
        weights = pkgutil.resolve_name(weights_of)(models[0].table).tolist()
        result["field_weights"] = {"fields": scorer.model.layout.field_names, "weights": weights}
    return result


def tables(result: Result, top: int) -> list[Table]:
    def rest(entries: list[dict]) -> str:
        more = len(entries) - top
        return f"{more} more are in --json, or raise --top." if more > 0 else ""

    found = []
    rows: list[tuple[str, ...]]
    if entries := result["importance"]:
        rows = [
            (e["field"], f"{e['ne_increase']:+.4f}", f"{e['standard_error']:.4f}")
            for e in entries[:top]
        ]
        title = f"Rise in NE when a column is shuffled, on {result['on']}"
        found.append(Table(title, ("column", "rise", "standard error"), rows, rest(entries)))
    if entries := result["split_gain"]:
        rows = [(e["field"], f"{e['share']:.1%}", f"{e['cumulative']:.1%}") for e in entries[:top]]
        title = "Gain of the trees' splits"
        found.append(Table(title, ("field", "share", "cumulative"), rows, rest(entries)))
    if entries := result["pairs"]:
        rows = [(*e["fields"], f"{e['strength']:.4f}") for e in entries]
        title = "Strongest pairs: the standard deviation of their logit, main effects removed"
        found.append(Table(title, ("field", "with", "strength"), rows, text_columns=2))
    if result["field_weights"]:
        found.append(_field_weights(result).table())
    return found


def charts(result: Result, top: int = TOP) -> list[Chart]:
    found: list[Chart] = []
    if result["importance"]:
        found.append(importance_chart(result["importance"][:top]))
    if entries := result["pairs"]:
        names, sizes = [" × ".join(e["fields"]) for e in entries], [e["strength"] for e in entries]
        found.append(Bars("Strongest pairs", "spread of logit, less main effects", names, sizes))
    if entries := result["split_gain"]:
        names, gains = [e["field"] for e in entries[:top]], [e["share"] for e in entries[:top]]
        found.append(Bars("Split gain", "fraction of all gain", names, gains))
        curve = Series("", range(len(entries) + 1), [0, *(e["cumulative"] for e in entries)])
        found.append(Lines("Cumulative split gain", "top fields", "fraction of all gain", [curve]))
    if result["field_weights"]:
        found.append(_field_weights(result))
    return found


def _field_weights(result: Result) -> HeatMap:
    own = result["field_weights"]
    return HeatMap("Weights of the pairs of fields", "", own["fields"], own["weights"])


def importance_chart(entries: list[dict]) -> Bars:
    lower, upper = (
        [e["ne_increase"] + sign * 1.96 * e["standard_error"] for e in entries] for sign in (-1, 1)
    )
    names, rises = [e["field"] for e in entries], [e["ne_increase"] for e in entries]
    return Bars("Importance", "rise in NE when shuffled", names, rises, (lower, upper))


def row_table(result: Result, top: int) -> Table:
    def shown(field: str) -> str:
        if (value := result["values"].get(field)) is None:
            return field
        return f"{field}={value[:_LONGEST_VALUE]}{'…' if len(value) > _LONGEST_VALUE else ''}"

    parts = result["contributions"]
    count = top + sum(not part["fields"] for part in parts)
    rows = [
        (part["kind"], " × ".join(map(shown, part["fields"])), f"{part['logit']:+.4f}")
        for part in parts[:count]
    ]
    if others := parts[count:]:
        rows.append((f"{len(others)} others", "", f"{sum(part['logit'] for part in others):+.4f}"))
    rows.append(("logit", "", f"{result['logit']:+.4f}"))
    title = f"Row {result['row']:,} ({result['place']}) has probability {result['probability']:.4g}"
    return Table(title, ("part", "of", "logit"), rows, text_columns=2)


def attention_tables(result: Result) -> list[Table]:
    return [
        Table(
            f"Attention over {name}, the oldest entry first. A weight of 1 is plain pooling.",
            ("entry", "value", "weight"),
            [(str(e["position"]), e["value"], f"{e['weight']:+.3f}") for e in entries],
            text_columns=2,
        )
        for name, entries in result["attention"].items()
        if entries
    ]
