"""Benchmarks of tolva beside other engines, and the models that they and the tests run.

Start with `__main__`, which is `make bench`. `models` has what is timed, `harness` times it, and `suites` has
the benchmarks of one thing each.
"""

import os

# These libraries report usage to their makers unless told otherwise before they are imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["NNCF_CI"] = "1"
# NumPy's BLAS threads would compete with the engine that is being timed.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
