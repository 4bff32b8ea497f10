import os
from pathlib import Path

from tests.support.needs import need


def sample(name):
    """A file of other people's, which is why it is not in the repository. docs/rules.md says whose."""
    return _shared(f"samples/{name}")


def data(name):
    """Likewise, a table. docs/cost-model.md says whose."""
    return _shared(f"data/{name}")


def _shared(name):
    folder = Path(os.environ.get("PHALANX_TEST_DATA") or Path(__file__).parents[3] / "shared")
    need((folder / name).exists(), f"set PHALANX_TEST_DATA to a folder that has {name}")
    return folder / name
