"""Users' models as graphs where they can be, and as black boxes otherwise. Each layer imports only those below.

- `prepared.py` joins a model to a grid, through `lower.py`, `guarded.py` and `checks.py`.
- `scikit/`, `trees/`, `pytorch/` and `onnx/` are the front ends, which read one library's models.
- `blocks/` has what the front ends build their graphs from.
- `calling/` calls any model: it makes the input, decodes the answers and tells one model from another.
"""
