"""Write the tables at the end of docs/targets.md, from the rows of tests/cases and their limits."""

from pathlib import Path

from tests.cases import CASES
from tests.targets import limits
from tests.targets.table import without_float64

PAGE = Path(__file__).parents[2] / "docs/targets.md"
MARK = "<!-- The rest is written by `python -m tests.commands.target_page`. -->\n"


def _counts(target: str, rows: list) -> str:
    found = [limit for case in rows if (limit := limits.of(case.name, target))]
    inside = sum(bool(limit.inputs or limit.tol) for limit in found)
    parts = {"hold": len(rows) - len(found), "hold inside a limit": inside, "do not": len(found) - inside}
    return ", ".join(f"{count} {what}" for what, count in parts.items() if count)


def tables() -> str:
    portable = [case for case in CASES if without_float64(case)]
    modelled = sum(not limits.of(case.name, "cuda-model") for case in CASES)
    lines = [
        f"\nThe table of cases has {len(CASES)} rows, of which {len(portable)} need no float64.\n",
        "| target | executed | modelled | only placed |",
        "|---|---|---|---|",
        f"| `cpu` | on the CPU provider and `onnx.reference`: {len(CASES)} hold | | on CUDA: {len(CASES)} |",
        f"| `cuda` | none | {modelled} hold, and are placed too | {len(CASES) - modelled} |",
        f"| `webgpu` | on a software Vulkan driver: {_counts('webgpu', portable)} | | |",
        f"| `openvino` | on its CPU device: {_counts('openvino', portable)} | | |",
        "\nThese rows do not hold as they stand.\n",
        "| on | rows | why | what is tested |",
        "|---|---|---|---|",
    ]
    for limit in limits.LIMITS:
        rows = ", ".join(f"`{pattern}`" for pattern in limit.rows.split())
        lines.append(f"| {', '.join(limit.targets)} | {rows} | {limit.reason} | {limit.what_is_tested} |")
    return "\n".join(lines) + "\n"


def page() -> str:
    return PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK + tables()


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
