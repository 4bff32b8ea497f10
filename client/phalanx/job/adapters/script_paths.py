"""The paths among a script's settings. One with the time in its name is another in each attempt.

The script may write its best model there by hand, and load it when training is over.
"""

import os
import re
from pathlib import Path, PurePath

from . import values

_NAME = re.compile("dir|path|folder|root|out|save|run|file|ckpt|checkpoint", re.IGNORECASE)
_LENGTH_MAX = 1024

State = tuple[str | None, dict[values.Place, str]]


class ScriptPaths:
    def __init__(self, first: values.First) -> None:
        self._job_id = os.environ.get("PHALANX_JOB_ID")
        settings = {
            place: each[-1] if values.form(each) == "copy" else each for place, each in first.saved.items()
        }
        self._paths = {
            place: os.path.abspath(each) for place, each in settings.items() if _is_path(place, each)
        }

    def state(self) -> State:
        return self._job_id, self._paths

    def moved(self, saved: State | None) -> set[tuple[Path, Path]]:
        """Return each old path with its new one. Another job has none, as its script may be edited."""
        old = saved[1] if saved and saved[0] == self._job_id else {}
        return {
            (Path(old[place]), Path(new)) for place, new in self._paths.items() if old.get(place, new) != new
        }


def _is_path(place: values.Place, value: object) -> bool:
    if type(value) is not str:
        return isinstance(value, PurePath)
    is_plausible = 0 < len(value) < _LENGTH_MAX and value.isprintable() and "://" not in value
    return is_plausible and (
        "/" in value or bool(_NAME.search(str(place[-1]))) or (len(place) == 2 and os.path.isdir(value))
    )
