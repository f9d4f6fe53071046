"""The engines, which label boxes of cells: by calling the model, by compiled kernels, or by pruning.

The subpackages are layers, and each imports only those before it: `codegen`, `devices`, `sampling`, `forests`,
`compiled` and `pruning`.
"""
