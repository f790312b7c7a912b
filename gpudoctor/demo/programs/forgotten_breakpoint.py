"""One rank stops at a breakpoint() that nobody can see."""

import os
import pdb
import pty

from gpudoctor.demo.programs.loop import train


def check_loss() -> None:
    os.dup2(pty.openpty()[1], 0)
    pdb.set_trace()
    print("resumed")


train(check_loss)
