"""Find the line of a program that bounds a container, or empties it."""

import ast
from typing import NamedTuple

from gpudoctor.readers.stacks.additions import added_to, last_name, walk

_REMOVING_METHODS = frozenset(("clear", "pop", "popleft", "popitem", "remove", "discard"))
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_LEAVING = (ast.Break, ast.Continue, ast.Return)

_Above = tuple[ast.AST, ...]


class BoundingLine(NamedTuple):
    line: int
    most: int | None = None  # The length that it tests for, where the program has that as a number.


def bounding_line(program: ast.Module, name: str, adding_line: int, length: int) -> BoundingLine | None:
    """A test of the length of the container that `adding_line` adds to, or else a line that takes items out of it.

    A test for a length that the container has passed is evidently no bound.
    """
    additions = (
        (
            target.value if isinstance(node, ast.Assign) and isinstance(target, ast.Subscript) else target,
            above,
        )
        for node, above in walk(program, ())
        if getattr(node, "lineno", None) == adding_line
        for target in added_to(node)
        if last_name(target) == name
    )
    if not (addition := next(additions, None)):
        return None
    container, round_it = ast.unparse(addition[0]), addition[1]
    tests: list[BoundingLine] = []
    removals: list[BoundingLine] = []
    for node, above in walk(_scope(addition[0], round_it), ()):
        if not _can_come_between(node, above, round_it):
            continue
        if isinstance(node, ast.If | ast.While) and _limits(node, container, round_it):
            comparisons = (one for one in ast.walk(node.test) if _compares_length(one, container))
            tests += (BoundingLine(node.lineno, _number_in(one, program)) for one in comparisons)
        elif _removes(node, container) or (_rebinds(node, container) and _shares_a_loop(above, round_it)):
            removals.append(BoundingLine(getattr(node, "lineno", 0)))
    tests = [test for test in tests if test.most is None or test.most >= length]
    return min(tests or removals, key=lambda one: abs(one.line - adding_line), default=None)


def emptying_line(program: ast.Module, name: str) -> BoundingLine | None:
    """A line that takes items out of another file's container, which it reaches as an attribute `name`."""
    nodes = list(ast.walk(program))
    reached = {ast.unparse(one) for one in nodes if isinstance(one, ast.Attribute) and one.attr == name}
    reached.discard(f"self.{name}")  # That is a container of this file's own.
    lines = (getattr(one, "lineno", 0) for one in nodes if any(_removes(one, words) for words in reached))
    return next(map(BoundingLine, lines), None)


def _scope(container: ast.expr, round_it: _Above) -> ast.AST:
    """The class, function or module in which the same words mean the same container."""
    variable = next((one.id for one in ast.walk(container) if isinstance(one, ast.Name)), None)
    for node in reversed(round_it):
        if variable == "self":
            if isinstance(node, ast.ClassDef):
                return node
        elif isinstance(node, _FUNCTIONS) and _is_local(variable, node):
            return node
    return round_it[0]


def _is_local(variable: str | None, function: ast.AST) -> bool:
    nodes = list(ast.walk(function))
    if any(isinstance(one, ast.Global | ast.Nonlocal) and variable in one.names for one in nodes):
        return False
    stored = {one.id for one in nodes if isinstance(one, ast.Name) and isinstance(one.ctx, ast.Store)}
    return variable in stored or any(isinstance(one, ast.arg) and one.arg == variable for one in nodes)


def _can_come_between(node: ast.AST, above: _Above, round_it: _Above) -> bool:
    """Whether a node can run between two additions. What stands before or after their loop cannot."""
    if _function_of(above) is not _function_of(round_it):
        return _function_of(above) is not None
    return _shares_a_loop((*above, node), round_it) or not any(isinstance(one, _LOOPS) for one in round_it)


def _function_of(above: _Above) -> ast.AST | None:
    return next((one for one in reversed(above) if isinstance(one, _FUNCTIONS)), None)


def _shares_a_loop(above: _Above, round_it: _Above) -> bool:
    return any(isinstance(one, _LOOPS) and one in round_it for one in above)


def _limits(test: ast.If | ast.While, container: str, round_it: _Above) -> bool:
    """Whether a test decides on adding or removing, and not only, say, on printing."""
    return test in round_it or any(
        isinstance(one, _LEAVING) or _removes(one, container) or _rebinds(one, container)
        for one in ast.walk(test)
    )


def _compares_length(node: ast.AST, container: str) -> bool:
    return isinstance(node, ast.Compare) and f"len({container})" in ast.unparse(node)


def _number_in(comparison: ast.AST, program: ast.Module) -> int | None:
    """The N of `len(x) >= N`, where that is a number, or a constant that the module sets to one."""
    match comparison:
        case (
            ast.Compare(left=ast.Call(), comparators=[side])
            | ast.Compare(left=side, comparators=[ast.Call()])
        ):
            if isinstance(side, ast.Name):
                values = [
                    one.value
                    for one in program.body
                    if isinstance(one, ast.Assign) and _rebinds(one, side.id)
                ]
                side = values[0] if len(values) == 1 else side
            if isinstance(side, ast.Constant) and isinstance(side.value, int):
                return side.value
    return None


def _removes(node: ast.AST, container: str) -> bool:
    match node:
        case ast.Call(func=ast.Attribute(value=target, attr=method)) if method in _REMOVING_METHODS:
            return ast.unparse(target) == container
        case (
            ast.Subscript(value=target, ctx=ast.Del())
            | ast.Subscript(value=target, slice=ast.Slice(), ctx=ast.Store())
        ):
            return ast.unparse(target) == container
    return False


def _rebinds(node: ast.AST, container: str) -> bool:
    """A line such as `x = []` or `x = x[-9:]`. One such as `x = self.kept` only gives an old container a name."""
    if not isinstance(node, ast.Assign) or _is_a_look_up(node.value):
        return False
    targets = (one for target in node.targets for one in getattr(target, "elts", [target]))
    return any(ast.unparse(one) == container for one in targets)


def _is_a_look_up(value: ast.expr) -> bool:
    match value:
        case ast.Subscript(slice=index):
            return not isinstance(index, ast.Slice)
        case ast.Name() | ast.Attribute() | ast.Call(func=ast.Attribute(attr="get" | "setdefault")):
            return True
    return False
