"""Fuzzers for the parsers that we wrote. README.md says how to run them."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
