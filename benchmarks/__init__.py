"""Lanewise beside its peers. docs/performance.md describes the method."""

import os

# Each library reads its switch as it is imported, which this precedes in every process.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
