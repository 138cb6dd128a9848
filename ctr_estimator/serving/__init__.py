"""A model server that speaks TF Serving's REST protocol and knows a model only by its export."""
