"""The edits that put lifted functions into a work tree of onnxscript, as a diff."""

import ast
import difflib
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from faithful_ops.cli.lifting import evidence, naming, printing, sources
from faithful_ops.cli.lifting.adapting import Function, Lifted
from faithful_ops.cli.lifting.sources import Import
from faithful_ops.cli.lifting.torchlib import OPS_FOLDER, Present, parsed, registration_of, text_at
from faithful_ops.diagnose.files import BadFileError

TEST_TABLE = Path("tests/function_libs/torch_lib/ops_test_data.py")
_FILES = {"aten::fft_": "fft", "aten::linalg_": "linalg", "aten::special_": "special", "prims::": "prims"}


@dataclass(frozen=True)
class Patch:
    diff: str
    files: list[Path]
    op_infos: list[str]
    """The rows of the test table that run the new functions."""
    ended: list[str]
    """The skips and expected failures that it takes out of those rows."""
    kept: list[str]
    """Those that it leaves, with their reasons. Only a run can tell whether they still apply."""


class _Edited:
    """A file's text with edits, each of which is given by its place in the text as it was."""

    def __init__(self, text: str, file: Path) -> None:
        self.text, self.body = text, parsed(text, file).body
        self._lines = text.encode().splitlines(keepends=True)
        self._edits: list[tuple[int, int, str]] = []

    def offset(self, line: int | None, column: int | None = 0) -> int:
        """The syntax tree counts columns in bytes."""
        return sum(map(len, self._lines[: (line or 1) - 1])) + (column or 0)

    def span(self, node: ast.stmt | ast.expr) -> tuple[int, int]:
        """A function begins with its decorators."""
        decorators = getattr(node, "decorator_list", ())
        start = self.offset(decorators[0].lineno) if decorators else self.offset(node.lineno, node.col_offset)
        return start, self.offset(node.end_lineno, node.end_col_offset)

    def replace(self, start: int, end: int, text: str) -> None:
        self._edits.append((start, end, text))

    def insert_before(self, node: ast.stmt | ast.expr, text: str) -> None:
        self.replace(self.span(node)[0], self.span(node)[0], text)

    def insert_after(self, node: ast.stmt | ast.expr, text: str) -> None:
        self.replace(self.span(node)[1], self.span(node)[1], text)

    def remove(self, statement: ast.stmt) -> None:
        """With the empty lines before it."""
        start, end = self.span(statement)
        self.replace(len(self.text.encode()[:start].rstrip(b"\n")), end, "")

    def result(self) -> str:
        old, new, done = self.text.encode(), b"", 0
        for start, end, text in sorted(self._edits, key=lambda edit: edit[:2]):
            new, done = new + old[done:start] + text.encode(), max(done, end)
        return (new + old[done:]).decode()


def _names_read(body: Iterable[ast.stmt]) -> set[str]:
    return {node.id for statement in body for node in ast.walk(statement) if isinstance(node, ast.Name)}


def _file_for(lifted: Lifted, torchlib: Sequence[Present]) -> Path:
    first = lifted.functions[0]
    old = (
        x
        for x in torchlib
        if x.node.name == first.name or (set(x.ops) & set(first.ops) and x.is_complex == first.is_complex)
    )
    name = next((name for start, name in _FILES.items() if first.ops[0].startswith(start)), "core")
    return next((x.file for x in old), OPS_FOLDER / f"{name}.py")


def _keep(file: _Edited, old: Present, name: str, ops: tuple[str, ...]) -> None:
    """Leave a function with these ops under this name. Without any it is private, and only others call it."""
    call = registration_of(old.node)
    assert call is not None
    flags = [*map(printing.unparsed, call.keywords), *["private=True"] * (not ops)]
    start, end = file.span(call)
    file.replace(start - len("@"), end, naming.registration(ops or old.ops, *flags))
    start = file.offset(old.node.lineno) + len("def ")
    file.replace(start, start + len(old.node.name), name)


def _place(file: _Edited, lifted: Lifted, own: Sequence[Present]) -> dict[str, str]:
    """Put the functions in. Gives the new names of those old ones whose rows must follow them."""
    by_name, moved, kept = {x.node.name: x for x in own}, dict[str, str](), dict[str, str]()
    ours, read = {function.name for function in lifted.functions}, _names_read(file.body)
    for name, old in by_name.items():
        taking = [x for x in lifted.functions if x.is_complex == old.is_complex and set(x.ops) & set(old.ops)]
        left = tuple(op for op in old.ops if not any(op in x.ops for x in taking))
        is_called = old == lifted.present or (name in read and name not in ours)
        if (taking or name in ours) and (left or is_called):
            kept[name] = f"_{name}_otherwise" if name in ours else name
            _keep(file, old, kept[name], left)
        elif taking and name not in ours:
            file.remove(old.node)
        if taking and not left and name not in ours:
            moved[name] = taking[0].name

    taken = {name: statement for statement in file.body for name in sources.bound_names(statement)}
    present = lifted.present.node.name if lifted.present else ""
    code = naming.written(lifted, kept.get(present, present), taken)
    # A new function follows its sister, or else takes its place in the alphabet.
    sisters = [by_name[name].node for name in by_name if name in ours]
    earlier = [x.node for x in own if x.node.name < lifted.functions[0].name and x.node.name[0] != "_"]
    anchor = (sisters or earlier or file.body)[-1]
    latest = max(code.found, key=lambda x: x.lineno, default=None)
    if code.helpers and latest and latest.lineno > (sisters[0] if sisters else anchor).lineno:
        # A new class or constant may need an earlier patch's helper on import.
        file.insert_after(latest, f"\n\n\n{code.helpers}")
    elif code.helpers and sisters:
        file.insert_before(sisters[0], f"{code.helpers}\n\n\n")
    elif code.helpers:
        file.insert_after(anchor, f"\n\n\n{code.helpers}")
    for function, text in zip(lifted.functions, code.functions, strict=True):
        if function.name in by_name and function.name not in kept:
            file.replace(*file.span(by_name[function.name].node), text)
        else:
            file.insert_after(by_name[function.name].node if function.name in kept else anchor, f"\n\n\n{text}")
    return moved


def _without_orphans(text: str, path: Path, read_before: Collection[str], elsewhere: str) -> str:
    """Remove the private helpers that only the old functions called."""
    file = _Edited(text, path)
    unread = set(read_before) - _names_read(file.body)
    functions = (x for x in file.body if isinstance(x, ast.FunctionDef) and x.name.startswith("_"))
    orphans = [x for x in functions if x.name in unread and not re.search(rf"\b{x.name}\b", elsewhere)]
    for orphan in orphans:
        file.remove(orphan)
    return _without_orphans(file.result(), path, read_before, elsewhere) if orphans else text


def _with_imports(text: str, path: Path, needed: Iterable[Import], read_before: Collection[str]) -> str:
    """Add the imports that are missing, and drop those that only the old functions used."""
    file = _Edited(text, path)
    statements = [x for x in file.body if sources.imports_in(x)]
    bound, read = {name for x in statements for name in sources.bound_names(x)}, _names_read(file.body)
    missing = [x for x in needed if x.bound not in bound and x.bound in read]
    groups = []
    for statement in statements:
        old = sources.imports_in(statement)
        joining = [x for x in missing if x.module and x.module == old[0].module and not (x.alias or old[0].alias)]
        missing = [x for x in missing if x not in joining]
        groups.append([*(x for x in old if x.bound in read or x.bound not in read_before), *joining])
    if [*groups, *printing.import_groups(missing)] == list(map(sources.imports_in, statements)):
        return text
    unchanged = {tuple(sources.imports_in(x)): ast.get_source_segment(text, x) for x in statements}
    block = printing.import_block([*filter(None, groups), *printing.import_groups(missing)], unchanged)
    file.replace(file.span(statements[0])[0], file.span(statements[-1])[1], block)
    return file.result()


def _calls_of(row: ast.expr) -> list[ast.Call]:
    """`TorchLibOpInfo(...)`, and then each `.skip(...)` and `.xfail(...)`."""
    if not isinstance(row, ast.Call):
        return []
    return [*_calls_of(row.func.value), row] if isinstance(row.func, ast.Attribute) else [row]


def row_for(function: Function, owner: str = "") -> str | None:
    if (op_info := evidence.op_info_of(function)) is None:
        return None
    items = [f'"{op_info}"', f"{owner}{function.name}", *["complex=True"] * function.is_complex]
    if owner and function.name in evidence.WRANGLERS:
        items.append(f"input_wrangler={evidence.WRANGLERS[function.name][0]}")
    return printing.wrapped("TorchLibOpInfo(", items, ")", " " * len("    ,"))


def _about_mark(mark: ast.Call, op_info: str) -> str:
    reasons = (word.value for word in mark.keywords if word.arg == "reason")
    reason = next((" ".join(str(x.value).split()) for x in reasons if isinstance(x, ast.Constant)), None)
    return f"{getattr(mark.func, 'attr', '')} of {op_info}" + (f' ("{reason}")' if reason else "")


def _edit_rows(table: _Edited, lifted: Lifted, owner: str, moved: Mapping[str, str]) -> tuple[list[str], ...]:
    """Gives the names of the rows, the marks that end, and those that stay."""
    assigned = (getattr(x, "value", None) for x in table.body if sources.bound_names(x) == ["TESTED_TORCHLIB_OPS"])
    rows = [
        calls for row in getattr(next(assigned, None), "elts", ()) if (calls := _calls_of(row)) and calls[0].args[1:]
    ]
    if not rows:
        raise BadFileError(f"{TEST_TABLE} has no table TESTED_TORCHLIB_OPS.")
    op_infos, ended, kept = list[str](), list[str](), list[str]()
    for function in lifted.functions:
        names = {f"{owner}.{name}" for name in (function.name, *(old for old in moved if moved[old] == function.name))}
        own = [calls for calls in rows if ast.unparse(calls[0].args[1]) in names]
        for info, *marks in own:
            op_infos.append(ast.literal_eval(info.args[0]))
            table.replace(*table.span(info.args[1]), f"{owner}.{function.name}")
            if marks and evidence.mends_all(lifted):
                table.replace(table.span(info)[1], table.span(marks[-1])[1], "")
            (ended if evidence.mends_all(lifted) else kept).extend(_about_mark(mark, op_infos[-1]) for mark in marks)
        op_info = evidence.op_info_of(function)
        sisters = [calls for calls in rows if ast.literal_eval(calls[0].args[0]) == op_info]
        # The table has one row for each name's real samples, and one for its complex ones.
        is_taken = any(("complex=True" in ast.unparse(calls[0])) == function.is_complex for calls in sisters)
        if op_info and not own and not is_taken:
            row = str(row_for(function, f"{owner}.")).replace("\n", "\n    ")
            after = table.offset(((sisters or rows)[-1][-1].end_lineno or 0) + 1)
            table.replace(after, after, f"    {row},\n")
            op_infos.append(op_info)
            if wrangler := evidence.WRANGLERS.get(function.name):
                last = [x for x in table.body if isinstance(x, ast.FunctionDef)][-1]
                table.insert_after(last, f"\n\n\ndef {''.join(wrangler)}")
    return list(dict.fromkeys(op_infos)), ended, kept


def _diff(root: Path, path: Path, new: str) -> Iterator[str]:
    old = (root / path).read_bytes().decode()
    # A checkout on Windows may have other line ends, which must not show as changes.
    lines = (re.findall(r".*\n|.+", text) for text in (old, new.replace("\n", "\r\n") if "\r\n" in old else new))
    for line in difflib.unified_diff(*lines, f"a/{path.as_posix()}", f"b/{path.as_posix()}"):  # type: ignore[arg-type,call-arg]
        yield line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n"


def patch_for(lifted: Lifted, root: Path, torchlib: Sequence[Present]) -> Patch:
    if not lifted.functions[0].ops:
        raise LookupError(f"{lifted.functions[0].name} translates an op of our own, which torchlib has no place for.")
    if lifted.is_idle:
        raise LookupError(f"In torchlib, {lifted.functions[0].name} would hand every call to the present function.")
    path = _file_for(lifted, torchlib)
    file, table = _Edited(text_at(root, path), path), _Edited(text_at(root, TEST_TABLE), TEST_TABLE)
    moved = _place(file, lifted, [x for x in torchlib if x.file == path])
    others = "".join(text_at(root, other) for other in {TEST_TABLE, *(x.file for x in torchlib)} - {path})
    text = _without_orphans(file.result(), path, read := _names_read(file.body), others)
    rows = _edit_rows(table, lifted, f"{path.stem}_ops", moved)
    changes = {path: _with_imports(text, path, lifted.imports, read), TEST_TABLE: table.result()}
    return Patch("".join(line for item in changes.items() for line in _diff(root, *item)), list(changes), *rows)
