"""The line that bounds or empties a container."""

import ast
import textwrap

import pytest

from gpudoctor.readers.stacks.bounds import bounding_line, emptying_line

LOOP = """\
MOST = 500
def train(loader, size):
    kept = []
    for batch in loader:
        kept.append(batch)
{in_loop}
    kept.clear()
def other(kept):
    kept.clear()
"""
METHODS = """\
class Model:
    def __init__(self):
        self.kept = {{}}
    def step(self, key):
        self.kept[key] = 1
    def at_end(self):
        {at_end}
class Other:
    def reset(self):
        self.kept.clear()
"""


def found(source):
    return bounding_line(ast.parse(source), "kept", adding_line=5, length=100)


@pytest.mark.parametrize(
    ("in_loop", "bound"),
    [
        ("if len(kept) >= 1000:\n    kept.clear()", (6, 1000)),
        ("if MOST < len(kept): kept = []", (6, 500)),
        ("while len(kept) > size: kept.pop(0)", (6, None)),
        ("if len(kept) * size > 9: break", (6, None)),
        ("if batch.is_last:\n    del kept[:]", (7, None)),
        ("kept = kept[-size:]", (6, None)),
        ("if len(kept) == 5: continue", None),
        ("if len(kept) > size: print(kept)", None),
        ("kept[-1].pop('id')", None),
        ("kept = loader.groups[batch.key]", None),
        ("pass", None),
    ],
)
def test_in_a_loop(in_loop, bound):
    assert found(LOOP.format(in_loop=textwrap.indent(in_loop, " " * 8))) == bound


@pytest.mark.parametrize(("at_end", "bound"), [("self.kept.popitem()", (7, None)), ("pass", None)])
def test_in_another_method_of_the_same_class(at_end, bound):
    assert found(METHODS.format(at_end=at_end)) == bound


def test_a_test_that_guards_the_addition():
    source = "kept = []\n\ndef remember(x):\n    if len(kept) < 4096:\n        kept.append(x)\n"
    assert found(source) == (4, 4096)


@pytest.mark.parametrize(
    ("line", "empties"),
    [
        ("trainer.kept.clear()", True),
        ("del self.meter.kept[:]", True),
        ("self.kept.clear()", False),
        ("kept.pop()", False),
    ],
)
def test_in_another_file(line, empties):
    assert emptying_line(ast.parse(f"import store\n{line}"), "kept") == ((2, None) if empties else None)
