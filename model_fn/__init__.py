"""One `model_fn` a model, on one shared head."""
