"""Benchmarks. docs/performance.md has their figures and method."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
