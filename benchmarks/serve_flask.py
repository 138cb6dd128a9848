"""The peer in serve.py: a SavedModel behind a plain Flask handler.

python benchmarks/serve_flask.py VERSION_DIR PORT
"""

import logging
import sys

import flask
import numpy as np
import tensorflow as tf


def create_app(version_dir: str) -> flask.Flask:
    session = tf.compat.v1.Session(graph=tf.Graph())
    graph = tf.compat.v1.saved_model.load(session, ["serve"], version_dir)
    signature = graph.signature_def["serving_default"]
    inputs = {
        column: session.graph.get_tensor_by_name(tensor.name)
        for column, tensor in signature.inputs.items()
    }
    fetches = {name: tensor.name for name, tensor in signature.outputs.items()}
    app = flask.Flask(__name__)

    @app.post("/v1/models/ctr:predict")
    def predict() -> dict[str, object]:
        rows = flask.request.get_json()["instances"]
        feeds = {
            tensor: [row.get(column, "" if tensor.dtype == tf.string else np.nan) for row in rows]
            for column, tensor in inputs.items()
        }
        outputs = {name: array.tolist() for name, array in session.run(fetches, feeds).items()}
        scored = zip(*outputs.values(), strict=True)
        return {"predictions": [dict(zip(outputs, row, strict=True)) for row in scored]}

    return app


if __name__ == "__main__":
    logging.getLogger("werkzeug").setLevel(logging.ERROR)  # Neither server logs requests.
    create_app(sys.argv[1]).run("127.0.0.1", int(sys.argv[2]), threaded=True)
