"""A Guard as one ONNX file. `writing` joins the user's `columns`, the `gates` and the `model`, and checks it."""

import edcap_dist.lowering.onnx  # noqa: F401  (It says what to install.)
