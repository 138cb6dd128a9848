"""The request and reply bodies of TF Serving's predict, classify and regress calls."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ctr_estimator.serving import limits
from ctr_estimator.serving.columns import Columns, Row, Rows, is_base64
from ctr_estimator.serving.errors import RequestError, quote
from ctr_estimator.serving.model import DEFAULT_SIGNATURE, Model, Outputs, Signature

Json = dict[str, Any]

_EXAMPLE_SIGNATURES = {"classify": "examples:classification", "regress": "examples:regression"}


class Call(NamedTuple):
    """What to score, and how to word the reply."""

    signature: Signature
    rows: Rows
    reply: Callable[[Outputs], Json]


def read_call(model: Model, method: str, body: Any) -> Call:
    if not isinstance(body, dict):
        raise RequestError(f"The body must be a JSON object, not {quote(body)}.")
    name = body.get("signature_name", "")
    if not isinstance(name, str):
        raise RequestError(f'"signature_name" must be a string, not {quote(name)}.')
    name = name or DEFAULT_SIGNATURE
    if method == "predict":
        return _read_predict(model.signature(name), body)

    if name not in (DEFAULT_SIGNATURE, expected := _EXAMPLE_SIGNATURES[method]):
        raise RequestError(f'The signature for :{method} is "{expected}", not {quote(name)}.')
    # The raw inputs give the same scores as tf.Examples would, without rounding to float32.
    signature = model.signature(DEFAULT_SIGNATURE)
    rows = signature.columns.read(_examples(signature.columns, body))
    return Call(signature, rows, _classes_reply if method == "classify" else _regression_reply)


def _read_predict(signature: Signature, body: Json) -> Call:
    columns = signature.columns
    if ("instances" in body) == ("inputs" in body):
        raise RequestError('The body needs exactly one of "instances" and "inputs".')
    if "instances" in body:
        return Call(signature, columns.read(_instances(columns, body["instances"])), _rows_reply)
    return Call(signature, columns.read(_inputs(columns, body["inputs"])), _columns_reply)


def _instances(columns: Columns, instances: Any) -> list[Row]:
    _check_rows(instances, "instances")
    return [_named(columns, instance, 'Each of "instances"') for instance in instances]


def _inputs(columns: Columns, inputs: Any) -> list[Row]:
    inputs = _named(columns, inputs, '"inputs"')
    given = {name: values for name, values in inputs.items() if values is not None}
    if not given:
        raise RequestError('"inputs" needs at least one column.')
    first = next(iter(given))
    for name, values in given.items():
        _check_rows(values, name)
        if len(values) != len(given[first]):
            raise RequestError(
                f"Column {quote(name)} has {len(values)} rows, "
                f"but {quote(first)} has {len(given[first])}."
            )
    columns.check_names(inputs)
    return [dict(zip(given, row, strict=True)) for row in zip(*given.values(), strict=True)]


def _examples(columns: Columns, body: Json) -> list[Row]:
    examples: Any = body.get("examples")
    _check_rows(examples, "examples")
    context = _object({} if body.get("context") is None else body["context"], '"context"')
    context = columns.unwrap(context)
    if _size(context) * len(examples) > limits.REPEATED_CONTEXT_BYTES:
        raise RequestError(
            f"The context, repeated for {len(examples):,} examples, exceeds the limit of "
            f"{limits.REPEATED_CONTEXT_BYTES // limits.MIB} MiB. Send fewer examples.",
            413,
        )
    return [context | columns.unwrap(_object(e, 'Each of "examples"')) for e in examples]


def _size(context: Row) -> int:
    try:
        return len(repr(context))
    except RecursionError:
        raise RequestError('"context" is nested too deeply.') from None


def _named(columns: Columns, value: Any, what: str) -> Row:
    """Return values by input name; a signature with one input also takes its value bare."""
    if len(columns.names) == 1 and (not isinstance(value, dict) or is_base64(value)):
        return {columns.names[0]: value}
    return _object(value, what)


def _object(value: Any, what: str) -> Row:
    if not isinstance(value, dict):
        raise RequestError(f"{what} must be an object keyed by column, not {quote(value)}.")
    return value


def _check_rows(rows: Any, key: str) -> None:
    if not isinstance(rows, list) or not rows:
        raise RequestError(f"{quote(key)} must be a list of at least one row.")
    if len(rows) > limits.ROWS:
        raise RequestError(
            f"{quote(key)} has {len(rows):,} rows; the limit is {limits.ROWS:,} a request.", 413
        )


def _rows_reply(outputs: Outputs) -> Json:
    if len(outputs) == 1:
        return {"predictions": next(iter(outputs.values()))}
    rows = zip(*outputs.values(), strict=True)
    return {"predictions": [dict(zip(outputs, row, strict=True)) for row in rows]}


def _columns_reply(outputs: Outputs) -> Json:
    return {"outputs": outputs if len(outputs) > 1 else next(iter(outputs.values()))}


def _classes_reply(outputs: Outputs) -> Json:
    clicks = outputs["probability"]
    return {"results": [[("0", q), ("1", p)] for q, p in zip(1 - clicks, clicks, strict=True)]}


def _regression_reply(outputs: Outputs) -> Json:
    return {"results": outputs["probability"]}
