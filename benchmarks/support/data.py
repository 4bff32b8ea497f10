"""Other people's tables, which are not in the repository."""

import os
from pathlib import Path


def path(name: str) -> Path:
    folder = Path(os.environ.get("PHALANX_TEST_DATA") or Path(__file__).parents[3] / "shared")
    if not (folder / "data" / name).exists():
        raise SystemExit(f"set PHALANX_TEST_DATA to a folder that has data/{name}")
    return folder / "data" / name
