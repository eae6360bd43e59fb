"""Makes packages/_shared importable by itself, as `_shared`."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "packages"))
