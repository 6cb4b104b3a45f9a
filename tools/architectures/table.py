"""The stored verdicts, and their section of docs/generated/coverage.md."""

import json
from pathlib import Path

STORED = Path(__file__).with_name("verdicts.json")
MATCH, STOPS, REFUSED, WRONG = "ok", "stops at another size", "does not export or run", "**wrong**"


def load() -> dict[str, list[str]]:
    """By architecture: the verdict without faithful_ops, and with it."""
    return json.loads(STORED.read_text(encoding="utf-8"))


def store(name: str, verdicts: list[str]) -> None:
    STORED.write_text(json.dumps(load() | {name: verdicts}, indent=1) + "\n", encoding="utf-8")


def section() -> list[str]:
    return [
        "## Architectures",
        "",
        "`python -m tools.architectures` shrinks each model, and gives it random weights. It exports the model with",
        "its batch and its length or image size free, and runs the file at three sizes. The relative error must be",
        "under 1e-3. A step of generation also starts from an empty cache.",
        "",
        "| architecture | stock | faithful |",
        "| --- | --- | --- |",
        *(f"| {name} | {stock} | {ours} |" for name, (stock, ours) in load().items()),
    ]
