"""Find the test of the rank, such as `if rank == 0`, that a line of Python stands under."""

import ast
import functools
import re
from collections.abc import Container, Iterator

from gpudoctor.model.rank_names import has_vague_rank, singles_out

_ABOUT_THE_RANK = re.compile(
    r"(?i)(?<![a-z])(?<!lora_)rank(?![a-z])|process_(?:index|zero|id)|(?:global|local)_zero|main_process"
    r"|is_(?:main|master|chief|root|leader|primary)|master_process"
)
# `local_rank != -1` and `rank is None` ask whether the job is distributed, which is the same on every rank.
_ABOUT_THE_JOB = ("== -1", "!= -1", ">= 0", "> -1", "< 0", "is None", "is not None")


def rank_test_around(source: ast.Module, line: int) -> str | None:
    """The innermost such test within the line's own function, as it is written."""
    aliases = _names_for_rank_tests(source)
    found = None
    for node in statements_around(source, line):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            found = _decorator(node)
        if isinstance(node, ast.If) and _is_about_the_rank(node.test, aliases):
            found = branch_of(node, line) or found
        found = _early_exit(node, line, aliases) or found
    return found


def statements_around(source: ast.Module, line: int) -> Iterator[ast.AST]:
    """The module and each statement that holds the line, the outermost first."""
    node: ast.AST | None = source
    while node is not None:
        yield node
        node = next((child for child in ast.iter_child_nodes(node) if _holds(child, line)), None)


def _is_about_the_rank(expression: ast.expr, aliases: Container[str] = ()) -> bool:
    if isinstance(expression, ast.BoolOp):
        return any(_is_about_the_rank(value, aliases) for value in expression.values)
    if isinstance(expression, ast.UnaryOp):
        return _is_about_the_rank(expression.operand, aliases)
    text = ast.unparse(expression)
    if text.endswith(_ABOUT_THE_JOB):
        return False
    return bool(_ABOUT_THE_RANK.search(text)) or any(_name_of(one) in aliases for one in ast.walk(expression))


@functools.lru_cache(maxsize=16)
def _names_for_rank_tests(source: ast.Module) -> set[str]:
    """Variables and functions that stand for such a test, as in `chief = rank == 0`, or for the rank itself."""
    names: set[str] = set()
    for node in ast.walk(source):
        if isinstance(node, ast.Assign) and _depends_on_the_rank_alone(node.value):
            names.update(filter(None, map(_name_of, node.targets)))
        if isinstance(node, ast.FunctionDef) and isinstance(last := node.body[-1], ast.Return):
            if last.value and _depends_on_the_rank_alone(last.value):
                names.add(node.name)
    return names


def _depends_on_the_rank_alone(value: ast.expr) -> bool:
    """Whether it is the rank or a test of it. A model or a path that is made from the rank is neither."""
    if isinstance(value, ast.BoolOp):
        return any(map(_depends_on_the_rank_alone, value.values))
    is_a_cast = isinstance(value, ast.Call) and _name_of(value.func) == "int"
    if is_a_cast or isinstance(value, ast.Compare | ast.UnaryOp):
        # A new name hides the old one, so `use_lora = rank > 0` must not pass.
        return _is_about_the_rank(value) and singles_out(f"if {ast.unparse(value)}", [0])
    name = f"{_name_of(value.func)}()" if isinstance(value, ast.Call) else _name_of(value)
    return _ABOUT_THE_RANK.search(name) is not None and not has_vague_rank(name)


def _name_of(node: ast.AST) -> str:
    """The name of a variable or an attribute. Empty for anything else."""
    if isinstance(node, ast.Name):
        return node.id
    return node.attr if isinstance(node, ast.Attribute) else ""


def branch_of(statement: ast.If, line: int) -> str | None:
    """Words for the branch that holds the line. None if the line is part of the test."""
    if line <= (statement.test.end_lineno or 0):
        return None
    test = f"if {ast.unparse(statement.test)}"
    return f"else of {test}" if statement.orelse and line >= statement.orelse[0].lineno else test


def _decorator(function: ast.FunctionDef | ast.AsyncFunctionDef) -> str | None:
    """One such as `@rank_zero_only`."""
    return next((f"@{ast.unparse(one)}" for one in function.decorator_list if _is_about_the_rank(one)), None)


def _early_exit(node: ast.AST, line: int, aliases: Container[str]) -> str | None:
    """A test such as `if rank != 0: return`, before the line and in the same block."""
    blocks = (getattr(node, name, ()) for name in ("body", "orelse"))
    block = next((one for one in blocks if any(_holds(statement, line) for statement in one)), ())
    for statement in reversed(block):
        if not isinstance(statement, ast.If) or (statement.end_lineno or line) >= line:
            continue
        leaves = isinstance(statement.body[-1], ast.Return | ast.Continue)
        if leaves and _is_about_the_rank(statement.test, aliases):
            return f"if {_opposite(statement.test)}"
    return None


def _opposite(test: ast.expr) -> str:
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return ast.unparse(test.operand)
    return f"not ({ast.unparse(test)})"


def _holds(node: ast.AST, line: int) -> bool:
    if not isinstance(node, ast.stmt | ast.ExceptHandler):
        return False
    return node.lineno <= line <= (node.end_lineno or node.lineno)
