"""Lanewise beside its peers. docs/performance.md describes the method."""

import os
import sys

# Each library reads its switch as it is imported, which this precedes in every process.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# OpenVINO and NNCF report through this package if they can import it.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
