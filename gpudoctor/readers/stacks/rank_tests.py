"""Find the test of the rank, such as `if rank == 0`, that a line of Python stands under."""

import ast
import re

_ABOUT_THE_RANK = re.compile(
    r"(?i)(?<![a-z])(?<!lora_)rank(?![a-z])|process_(?:index|zero|id)|(?:global|local)_zero|main_process"
    r"|is_(?:main|master|chief|root|leader|primary)|master_process"
)


def rank_test_around(source: ast.Module, line: int) -> str | None:
    """The innermost such test within the line's own function, as it is written."""
    found = None
    node: ast.AST | None = source
    while node is not None:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            found = None
        if isinstance(node, ast.If) and line > (node.test.end_lineno or 0):
            test = ast.unparse(node.test)
            if _ABOUT_THE_RANK.search(test):
                in_else = bool(node.orelse) and line >= node.orelse[0].lineno
                found = f"else of if {test}" if in_else else f"if {test}"
        node = next((child for child in ast.iter_child_nodes(node) if _holds(child, line)), None)
    return found


def _holds(node: ast.AST, line: int) -> bool:
    if not isinstance(node, ast.stmt | ast.ExceptHandler):
        return False
    return node.lineno <= line <= (node.end_lineno or node.lineno)
