"""A request in no protocol's terms, its stream of updates, the model's lifetime, and the Python API."""
