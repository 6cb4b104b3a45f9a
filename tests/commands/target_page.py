"""Write the tables at the end of docs/targets.md, from the rows of tests/cases and their limits."""

from pathlib import Path

from tests.cases import CASES
from tests.targets import limits
from tests.targets.table import without_float64

PAGE = Path(__file__).parents[2] / "docs/targets.md"
MARK = "<!-- The rest is written by `python -m tests.commands.target_page`. -->\n"
_MOST_NAMED = 12


def _counts(target: str, rows: list) -> str:
    found = [limit for case in rows if (limit := limits.of(case.name, target))]
    inside = sum(bool(limit.inputs) for limit in found)
    parts = {"hold": len(rows) - len(found), "hold inside a limit": inside, "give an error": len(found) - inside}
    return ", ".join(f"{count} {what}" for what, count in parts.items() if count)


def tables() -> str:
    portable = [case for case in CASES if without_float64(case)]
    everything = f"{len(CASES)} hold"
    lines = [
        f"\nThe table of cases has {len(CASES)} rows, of which {len(portable)} need no float64.\n",
        "| target | runtime | how | rows |",
        "|---|---|---|---|",
        f"| `cpu` | the CPU provider on x86-64, and `onnx.reference` | executed | {everything} |",
        f"| `cpu` | the CPU provider on ARM64 | executed under QEMU | {everything} |",
        f"| `cpu` | WebGPU | executed on a software driver | {_counts('default-webgpu', CASES)} |",
        f"| `cpu`, `cuda` | CUDA | modelled and placed, and not executed | {everything} |",
        f"| `webgpu` | WebGPU | executed on a software driver | {_counts('webgpu', portable)} |",
        f"| `openvino` | OpenVINO's CPU device | executed | {_counts('openvino', portable)} |",
        f"| `opencv` | OpenCV | executed | {_counts('opencv', portable)} |",
        "\nThese rows do not hold as they stand. The runtime `default-webgpu` is WebGPU with the default file.\n",
        "| on | rows | why | what is tested |",
        "|---|---|---|---|",
    ]
    for limit in limits.LIMITS:
        patterns = limit.rows.split()
        rows = ", ".join(f"`{pattern}`" for pattern in patterns)
        rows = rows if len(patterns) <= _MOST_NAMED else "those in `tests/targets/limits.py`"
        lines.append(f"| {', '.join(limit.targets)} | {rows} | {limit.reason} | {limit.what_is_tested} |")
    return "\n".join(lines) + "\n"


def page() -> str:
    return PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK + tables()


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
