"""Find the test of the rank, such as `if rank == 0`, that a line of Python stands under."""

import ast
import re

_ABOUT_THE_RANK = re.compile(
    r"(?i)(?<![a-z])(?<!lora_)rank(?![a-z])|process_(?:index|zero|id)|(?:global|local)_zero|main_process"
    r"|is_(?:main|master|chief|root|leader|primary)|master_process"
)
# `local_rank != -1` and `rank is None` ask whether the job is distributed, which is the same on every rank.
_ABOUT_THE_JOB = re.compile(r"\w*rank (?:[!=]= -1|>= 0|is (?:not )?None)")


def rank_test_around(source: ast.Module, line: int) -> str | None:
    """The innermost such test within the line's own function, as it is written."""
    found = None
    node: ast.AST | None = source
    while node is not None:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            found = _decorator(node)
        if isinstance(node, ast.If) and line > (node.test.end_lineno or 0) and (test := _text_of(node.test)):
            in_else = bool(node.orelse) and line >= node.orelse[0].lineno
            found = f"else of if {test}" if in_else else f"if {test}"
        found = _early_exit(node, line) or found
        node = next((child for child in ast.iter_child_nodes(node) if _holds(child, line)), None)
    return found


def _text_of(expression: ast.expr) -> str | None:
    """Its text, if it is about the rank."""
    text = ast.unparse(expression)
    return text if _ABOUT_THE_RANK.search(_ABOUT_THE_JOB.sub("", text)) else None


def _decorator(function: ast.FunctionDef | ast.AsyncFunctionDef) -> str | None:
    """One such as `@rank_zero_only`."""
    texts = filter(None, map(_text_of, function.decorator_list))
    return next((f"@{text}" for text in texts), None)


def _early_exit(node: ast.AST, line: int) -> str | None:
    """A test such as `if rank != 0: return`, before the line and in the same block."""
    blocks = (getattr(node, name, ()) for name in ("body", "orelse"))
    block = next((one for one in blocks if any(_holds(statement, line) for statement in one)), ())
    for statement in reversed(block):
        if not isinstance(statement, ast.If) or (statement.end_lineno or line) >= line:
            continue
        if isinstance(statement.body[-1], ast.Return | ast.Continue) and _text_of(statement.test):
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
