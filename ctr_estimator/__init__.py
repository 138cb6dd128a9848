"""Classic click-through models, from a raw log to a SavedModel."""
