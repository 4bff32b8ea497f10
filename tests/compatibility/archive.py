"""A home as one text file: all that a testbed and its jobs had stored, in a form that a diff can show.

Each file follows a line `==> NAME <==`. A database is its SQL. `$HOME` and `$PYTHON` stand for where it ran.
"""

import contextlib
import re
import sqlite3
import sys
from pathlib import Path


def pack(root: Path, paths: list[Path]) -> str:
    texts = {path: _dump(path) if path.suffix == ".db" else path.read_text() for path in sorted(paths)}
    whole = "".join(f"==> {path.relative_to(root)} <==\n{text}\n" for path, text in texts.items())
    return whole.replace(str(root), "$HOME").replace(sys.executable, "$PYTHON")


def unpack(archive: Path, root: Path) -> None:
    whole = archive.read_text().replace("$HOME", str(root)).replace("$PYTHON", sys.executable)
    _, *parts = re.split(r"^==> (.+) <==\n", whole, flags=re.M)
    for name, text in zip(parts[::2], parts[1::2], strict=True):
        for folder in reversed((root / name).parents):
            folder.mkdir(mode=0o700, exist_ok=True)
        (path := root / name).touch(mode=0o600)
        if path.suffix == ".db":
            with contextlib.closing(sqlite3.connect(path)) as db:
                db.executescript(text)
        else:
            path.write_text(text.removesuffix("\n"))


def _dump(path: Path) -> str:
    def as_text(blob: re.Match) -> str:
        return "CAST('{}' AS BLOB)".format(bytes.fromhex(blob[1]).decode().replace("'", "''"))

    with contextlib.closing(sqlite3.connect(path)) as db:
        lines = [
            f"PRAGMA {name} = {db.execute(f'PRAGMA {name}').fetchone()[0]};"
            for name in ("application_id", "user_version")
        ]
        return "\n".join([*lines, *(re.sub(r"\bX'([0-9A-F]*)'", as_text, each) for each in db.iterdump())])
