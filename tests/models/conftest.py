"""Real models are downloaded or exported on first use by tools/zoo.py, which these tests import as `zoo`."""

import os
import sys
from pathlib import Path

sys.path += [str(Path(__file__).parents[2] / folder) for folder in ("tools", "tests/python")]
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
