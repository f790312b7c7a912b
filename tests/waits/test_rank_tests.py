"""The ways in which people keep a call to one rank, besides a plain `if`."""

import ast

import pytest

from gpudoctor.readers.stacks.rank_tests import rank_test_around


@pytest.mark.parametrize(
    ("source", "test"),
    [
        ("def f():\n if rank != 0:\n  return\n with x:\n  call()", "if not (rank != 0)"),
        ("for x in y:\n if not is_main:\n  continue\n call()", "if is_main"),
        ("@rank_zero_only\ndef f():\n call()", "@rank_zero_only"),
        ("def f():\n if rank == 0:\n  log()\n call()", None),
        ("def f():\n call()\n if rank:\n  return", None),
        ("chief = rank == 0\nif chief and step:\n call()", "if chief and step"),
        ("self.me = dist.get_rank()\nif self.me == 0:\n call()", "if self.me == 0"),
        ("me = int(os.environ['RANK'])\ndef f():\n if me:\n  return\n call()", "if not (me)"),
        ("def writes():\n return get_rank() == 0\nif writes():\n call()", "if writes()"),
        ("model = load(rank)\nif model.training:\n call()", None),
        ("spread = args.local_rank != -1\nif spread:\n call()", None),
        ("if args.local_rank != -1:\n call()", None),
        ("gpu = args.local_rank\nif gpu != -1:\n call()", None),
        ("gpu = args.local_rank\nif gpu == 0:\n call()", "if gpu == 0"),
        ("self.r = rank\nif self.r > 0:\n call()", None),
        ("use_lora = rank > 0\nif use_lora:\n call()", None),
        ("r = args.adapter_rank\nif r:\n call()", None),
        ("me = hvd.rank()\nif me:\n call()", "if me"),
        ("if not (get_rank() < 0 or dry_run):\n call()", None),
        ("if rank is not None and rank == 0:\n call()", "if rank is not None and rank == 0"),
    ],
)
def test_the_test_that_a_call_stands_under(source, test):
    line = source[: source.index("call")].count("\n") + 1
    assert rank_test_around(ast.parse(source), line) == test
