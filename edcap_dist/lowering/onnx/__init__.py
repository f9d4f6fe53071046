"""The front end for ONNX: dense graphs, SVMs and trees are lowered, and the rest run in onnxruntime."""

from edcap_dist.core.errors import InputError

try:
    import onnx  # noqa: F401
    import onnxruntime  # noqa: F401
except ImportError as error:
    raise InputError(
        "ONNX models need two more packages: pip install onnx onnxruntime (onnxruntime-gpu for a GPU)."
    ) from error
