"""Keeps the rows of Lightning's CSV logger, which a stop would leave unwritten and a restart would delete."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from .. import files
from . import traits

CSV_BYTES_MAX = 16 << 20


def capture(loggers: Iterable[Any]) -> list[dict[str, Any]]:
    """This also has TensorBoard write what it holds, as the process may be killed next."""
    for logger in loggers:
        if type(writer := _writer_of(logger)).__name__ == "SummaryWriter":
            writer.flush()
    return list(map(_rows_of, _csv_writers(loggers)))


def restore(loggers: Iterable[Any], saved: Sequence[Mapping[str, Any]]) -> None:
    for writer, rows in zip(_csv_writers(loggers), saved, strict=False):
        path = Path(writer.metrics_file_path)
        if rows["written"]:
            path.write_bytes(rows["written"])
        elif rows["written"] is not None:
            path.unlink(missing_ok=True)
        writer.metrics, writer.metrics_keys = rows["unwritten"], rows["columns"]


def _rows_of(writer: Any) -> dict[str, Any]:
    path = Path(writer.metrics_file_path)
    written: bytes | None = b""
    with files.unless_gone():
        written = path.read_bytes() if path.stat().st_size <= CSV_BYTES_MAX else None
    return {"written": written, "unwritten": writer.metrics, "columns": writer.metrics_keys}


def _csv_writers(loggers: Iterable[Any]) -> list[Any]:
    return [
        each for each in map(_writer_of, loggers) if "://" not in getattr(each, "metrics_file_path", "://")
    ]


def _writer_of(logger: Any) -> Any:
    """Only rank 0's loggers have one. Other loggers' writers may answer to any attribute."""
    is_ours = traits.is_a(logger, "CSVLogger") or traits.is_a(logger, "TensorBoardLogger")
    return logger._experiment if is_ours else None
