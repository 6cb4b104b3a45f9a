"""Imports point one way, and each outside dependency stays in its place. docs/architecture.md gives the rules."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import faithful_ops

PACKAGE = Path(faithful_ops.__file__).parent
ROOT = Path(__file__).parent.parent
# A part may import those in its own row and in later ones.
PARTS = [
    {"__main__"},
    {"cli"},
    {"__init__"},
    {"diagnose"},
    {"api"},
    {"registration"},
    {"pipeline"},
    {"finishing"},
    {"passes"},
    {"frontend", "ops"},
    {"targets"},
    {"onnx", "registry", "_version"},
]
LEVEL = {part: level for level, row in enumerate(PARTS) for part in row}
RUNTIMES = ("onnxruntime", "openvino")
PRIVATE_NAME = re.compile(r"^(torch|onnxscript|onnx_ir)(\.\w+)*\._(?!_)")
DOCUMENTED = ("torch.ops.", "torch._check", "sys._getframe")


def module_name(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


SOURCES = {module_name(path): path.read_text(encoding="utf-8") for path in PACKAGE.rglob("*.py")}


def part_of(module):
    return [*module.split("."), "__init__"][1]


def imports(source):
    """Every imported name, those inside functions too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


IMPORTS = {module: set(imports(source)) for module, source in SOURCES.items()}
OWN_IMPORTS = {
    module: {name if name in SOURCES else name.rpartition(".")[0] for name in names if name.startswith("faithful_ops")}
    for module, names in IMPORTS.items()
}


def test_imports_point_one_way():
    assert {part_of(module) for module in SOURCES} == set(LEVEL)
    assert not [
        (module, used)
        for module, names in OWN_IMPORTS.items()
        for used in names
        if LEVEL[part_of(used)] < LEVEL[part_of(module)]
    ]


def test_no_module_is_in_a_cycle():
    assert set(graphlib.TopologicalSorter(OWN_IMPORTS).static_order()) == set(SOURCES)


def test_only_diagnose_imports_a_runtime():
    users = {part_of(module) for module, names in IMPORTS.items() if any(name.startswith(RUNTIMES) for name in names)}
    assert users == {"diagnose"}


def test_kernels_name_no_runtime():
    runtime = re.compile(r"onnx ?runtime|\bORT\b|cuda(?! eager)|webgpu|openvino|tensorrt|cpu provider", re.IGNORECASE)
    found = {module: runtime.findall(source) for module, source in SOURCES.items() if part_of(module) == "ops"}
    assert found
    assert not {module: names for module, names in found.items() if names}


def test_private_names_stand_in_one_file():
    found = []
    for module, source in SOURCES.items():
        dotted = {ast.unparse(node) for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute)}
        names = (name for name in dotted | IMPORTS[module] if not name.startswith(DOCUMENTED))
        found += [(module, name) for name in names if PRIVATE_NAME.match(name) or name.startswith("unittest")]
    assert not found


def test_only_that_file_reads_a_private_attribute():
    def is_foreign(node):
        owner = ast.unparse(node.value)
        is_op = owner.startswith(("aten", "prims", "torch.ops", "torch.Tensor")) or ast.unparse(node).startswith(
            DOCUMENTED
        )
        return re.match(r"_(?!_|replace$)", node.attr) and owner not in ("self", "other") and not is_op

    found = {
        (module, ast.unparse(node))
        for module, source in SOURCES.items()
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Attribute) and is_foreign(node) and not module.endswith(".private")
    }
    assert not found


def test_tools_do_not_import_tests():
    files = list((ROOT / "tools").rglob("*.py"))
    assert files
    assert not [path for path in files for name in imports(path.read_text("utf-8")) if name.startswith("tests")]


def test_the_tests_mirror_the_package():
    folders = {path.parent.relative_to(ROOT / "tests") for path in (ROOT / "tests").rglob("test_*.py")}
    assert not [folder for folder in folders if not (PACKAGE / folder).is_dir() and not (ROOT / folder).is_dir()]


# Runs in a new interpreter, since this one has imported and exported already.
FRESH_IMPORT = """
import sys
sys.modules["onnxruntime"] = None
import torch
from onnxscript.rewriter.rules.common import _basic_rules

kept = _basic_rules.SlicesSplit
del _basic_rules.SlicesSplit
import faithful_ops
assert not [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("faithful_ops")]
try:
    faithful_ops.register()
    sys.exit("register() did not see that a name has moved")
except RuntimeError as error:
    assert "SlicesSplit has moved" in str(error) and "tested versions of onnxscript" in str(error), error
_basic_rules.SlicesSplit = kept

model, args = torch.nn.Linear(2, 2).eval(), (torch.ones(1, 2),)
assert "faithful_ops.version" not in torch.onnx.export(model, args, dynamo=True).model.metadata_props
assert "faithful_ops.version" in faithful_ops.export(model, args).model.metadata_props
"""


def test_importing_changes_nothing_and_needs_neither_a_runtime_nor_a_private_name():
    result = subprocess.run([sys.executable, "-c", FRESH_IMPORT], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
