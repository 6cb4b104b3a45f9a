"""The stored verdicts: a file for each dtype and exporter, a line for each entry, a letter for each sample."""

import fcntl
from pathlib import Path

DTYPES = ("float32", "float64", "float16", "bfloat16", "complex64")
GENERATED = Path(__file__).parents[2] / "docs/generated"
FOLDER = Path(__file__).parent / "results"


def _parse(text: str) -> dict[str, str]:
    return dict(line.split() for line in text.splitlines())


def load(folder: Path, dtype: str, exporter: str) -> dict[str, str]:
    path = folder / f"{dtype}-{exporter}.txt"
    return _parse(path.read_text(encoding="utf-8")) if path.exists() else {}


def store(folder: Path, dtype: str, exporter: str, name: str, letters: str) -> None:
    """Replace one entry's line. Several sweeps may be writing."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / f"{dtype}-{exporter}.txt").open("a+", encoding="utf-8") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        lines = sorted((_parse(file.read()) | {name: letters}).items())
        file.truncate(0)
        file.writelines(f"{name} {letters}\n" for name, letters in lines)
