"""Each feature's latent vector: as a file, as neighbours, and in TensorBoard."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from ctr_estimator.run import files
from ctr_estimator.run.version import Version
from ctr_estimator.scoring.outputs import escaped, is_formula
from ctr_estimator.system.console import Console
from feature_builder.errors import InputError, suggestion

PROJECTED = 10_000  # TensorBoard's projector is slow past this many points


@dataclass(frozen=True)
class Embeddings:
    """The ids that some training row held. A blend shows its weightiest member with vectors."""

    features: pa.Table  # field, value, count, weight
    vectors: np.ndarray

    @classmethod
    def of(cls, version: Version, most: int | None = None) -> Self:
        """Given `most`, keep only so many of the most frequent, in that order."""
        if not (with_vectors := [own for own in version.models if has_vectors(own)]):
            raise InputError(
                f"{version.model.name} has no latent vectors. Train a model such as fm or ffm."
            )
        version = with_vectors[0]
        model, schema = version.model, version.model.schema
        counts = model.layout.shared_counts if model.shared_histories else schema.counts
        seen = [np.flatnonzero(counts[field.ids] > 0) for field in schema.fields]
        named = list(zip(schema.fields, seen, strict=True))
        ids = np.concatenate([field.ids[own] for field, own in named])
        labels = {
            "field": pa.concat_arrays([pa.repeat(field.name, len(own)) for field, own in named]),
            "value": pa.concat_arrays([field.value_names(own) for field, own in named]),
        }
        if most:
            top = np.argsort(-counts[ids], kind="stable")[:most]
            ids, labels = ids[top], {name: cells.take(top) for name, cells in labels.items()}
        has_linear = "w" in version.variables
        features = labels | {
            "count": counts[ids],
            "weight": version.table("w")[ids] if has_linear else np.zeros(len(ids)),
        }
        return cls(pa.table(features), version.table(model.spec.embeddings)[ids])

    def write(self, output: Path, console: Console, spreadsheet: bool) -> None:
        """Parquet has one list column, `vector`. CSV has a column for each factor."""
        table, width = self.features, self.vectors.shape[1]
        with files.replacing(output) as draft:
            if output.suffix.lower() in (".parquet", ".pq"):
                vectors = pa.FixedSizeListArray.from_arrays(self.vectors.ravel(), width)
                pq.write_table(table.append_column("vector", vectors), draft)
                return
            for place, name in enumerate(("field", "value")):
                cells = table[name].combine_chunks()
                if spreadsheet:
                    table = table.set_column(place, name, escaped(cells))
                elif is_formula(cells).any():
                    console.warn(
                        f"a spreadsheet would run some {name}s as formulas; "
                        "--spreadsheet escapes them."
                    )
            for place in range(width):
                table = table.append_column(f"v{place}", [self.vectors[:, place]])
            pyarrow.csv.write_csv(table, draft)

    def near(self, query: str, count: int) -> list[dict[str, Any]]:
        """Return the values of one field whose vectors are nearest, by cosine, to FIELD=VALUE's."""
        fields = pc.unique(self.features["field"]).to_pylist()
        # A field's name may itself hold "=".
        named = [name for name in fields if query.startswith(f"{name}=")]
        if (field := max(named, key=len, default=None)) is None:
            raise InputError(
                f'--near "{query}" must be FIELD=VALUE. '
                + suggestion(query.partition("=")[0], fields)
            )
        rows = np.flatnonzero(pc.equal(self.features["field"], field))
        value, own = query.removeprefix(f"{field}="), self.features.take(rows)
        if (place := pc.index(own["value"], value).as_py()) < 0:
            known = own["value"][:PROJECTED].to_pylist()
            raise InputError(
                f'"{value}" has no vector of its own in "{field}". {suggestion(value, known)}'
            )
        vectors = self.vectors[rows]
        directions = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-30)
        similarity = directions @ directions[place]
        order = np.argsort(-similarity, kind="stable")
        nearest = order[order != place][:count]
        return own.append_column("similarity", [similarity]).take(nearest).to_pylist()


def write_projector(version: Version) -> None:
    """Show the most frequent ids, labelled, in TensorBoard's projector."""
    run, top = version.run.path, Embeddings.of(version, PROJECTED)
    shown = zip(top.features["field"].to_pylist(), top.features["value"].to_pylist(), strict=True)
    rows = [("feature", "field"), *((f"{field}={value}", field) for field, value in shown)]
    lines = ("\t".join(" ".join(cell.split()) for cell in row) for row in rows)
    files.write_text(run / "projector/labels.tsv", "\n".join(lines) + "\n")
    with files.replacing(run / "projector/vectors.bytes") as draft:
        top.vectors.astype(np.float32).tofile(draft)
    files.write_text(
        run / "projector_config.pbtxt",
        f'embeddings {{ tensor_name: "vectors" tensor_shape: {list(top.vectors.shape)} '
        'tensor_path: "projector/vectors.bytes" metadata_path: "projector/labels.tsv" }\n',
    )


def has_vectors(version: Version) -> bool:
    models = [own.model for own in version.models]
    return any(model.spec.embedding_width(model.layout, model.settings) for model in models)
