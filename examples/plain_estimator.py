"""FFM in a plain tf.estimator.Estimator, from the three library packages alone.

python examples/plain_estimator.py TRAIN.csv FOLDER
"""

import sys
from pathlib import Path

import tensorflow as tf

from feature_builder.features import build_features
from feature_builder.receiver import serving_input_receiver
from input_fn.dataset import input_fn
from input_fn.log import Log
from input_fn.preparation import Preparation
from input_fn.source import Source
from input_fn.split import Split
from model_fn import ffm
from model_fn.settings import Settings

log, folder = Log(Source((sys.argv[1],), label="label")), Path(sys.argv[2])
prepared = Preparation(Split(log), folder / "prepared").run()
schema = prepared.schema

features = build_features(schema)
for name, column in features.columns.items():
    print(f"{name}: {type(column).__name__} of {column.num_buckets} ids")

estimator = tf.estimator.Estimator(
    ffm.model_fn,
    model_dir=folder / "model",
    params={"layout": schema.layout(), "settings": Settings(factor_dim=4)},
)
estimator.train(
    lambda: input_fn(prepared.train, batch_size=256, epochs=3, dropout=prepared.dropout)
)
metrics = estimator.evaluate(lambda: input_fn(prepared.valid, shuffle=False))
print(f"NE {metrics['ne']:.4f}, AUC {metrics['auc']:.4f}")

# The receiver applies the same encoding to raw requests.
estimator.export_saved_model(str(folder / "export"), lambda: serving_input_receiver(schema))
