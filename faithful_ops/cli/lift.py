"""One kernel in the form of onnxscript's torchlib: as a module that stands alone, or as a patch for a work tree."""

import textwrap
from pathlib import Path

from faithful_ops.cli.lifting import adapting, evidence, naming, patching, printing, torchlib
from faithful_ops.cli.lifting.adapting import Lifted
from faithful_ops.cli.lifting.sources import Import


def _filled(*paragraphs: str) -> str:
    return "\n\n".join(textwrap.fill(text, printing.WIDTH) for text in paragraphs if text)


def _about(lifted: Lifted) -> str:
    kind = "This is the reference form." if lifted.target is None else f'It is specialised to target "{lifted.target}".'
    idle = " Its fix is of no use there, or needs what only tracing sees, so it hands every call on." * lifted.is_idle
    return _filled(f"Fixes: {lifted.fixes}.", f"Error bound: {lifted.bound}.", kind + idle)


def module_for(lifted: Lifted) -> str:
    imports, present = {Import("__future__", "annotations"), *lifted.imports}, ""
    if lifted.present:
        present = f"_{lifted.present.node.name}_otherwise"
        imports.add(Import(lifted.present.module, lifted.present.node.name, present))
    code = naming.written(lifted, present, {})
    rows = "".join(f"{row},\n" for row in map(patching.row_for, lifted.functions) if row)
    tests = f"\nFor TESTED_TORCHLIB_OPS in torchlib's ops_test_data.py:\n\n{textwrap.indent(rows, '    ')}" * bool(rows)
    header = f'"""{lifted.functions[0].name}, from faithful_ops (MIT licence).\n\n{_about(lifted)}\n{tests}"""\n\n'
    start = header + printing.import_block(printing.import_groups(imports), {})
    return "\n\n\n".join(filter(None, [start, code.helpers, *code.functions])) + "\n"


def _lifted(op: str, target: str | None) -> Lifted:
    return adapting.lift(op, target, torchlib.present_functions(torchlib.INSTALLED))


def lifted_module(op: str, target: str | None = None) -> str:
    """The source of the kernel for `op`: an ATen name such as "aten::add.Tensor" or "add", or a function's name."""
    return module_for(_lifted(op, target))


def fault_script(op: str) -> str:
    if (script := evidence.fault_script(_lifted(op, None))) is None:
        raise LookupError(f"PyTorch's tests have no samples of {op}, from which a script could show its fault.")
    return script


def lifted_patch(op: str, checkout: Path, target: str | None = None) -> str:
    """A diff, after a text for the pull request, which `git apply` and `patch` pass over."""
    present = torchlib.present_functions(checkout)
    lifted = adapting.lift(op, target, present)
    patch = patching.patch_for(lifted, checkout, present)
    if not patch.diff:
        raise LookupError(f"{checkout} has this patch already.")
    rows = f"Rows of the test table: {', '.join(patch.op_infos) or 'none, since PyTorch has no samples of this op'}."
    ended = f"It ends the {', and the '.join(patch.ended)}." if patch.ended else ""
    kept = f"It leaves the {', and the '.join(patch.kept)}." if patch.kept else ""
    layout = "Run those rows for expected failures that now pass, and `lintrunner -a`." if lifted.target else ""
    parts = [f"Mend {lifted.functions[0].ops[0]}", _about(lifted), _filled(rows, ended, kept, layout)]
    if script := evidence.fault_script(lifted):
        parts += ["This script shows the fault:", textwrap.indent(script, "    ").rstrip()]
    return "\n\n".join([*parts, patch.diff])
