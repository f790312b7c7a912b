"""A rank builds an extension, and the build tool never returns."""

import os
from pathlib import Path

from torch.utils.cpp_extension import load_inline

from gpudoctor.demo.programs.loop import train

NINJA = '#!/bin/sh\n[ "$1" = --version ] && exec echo 1.11\n: > ../ready-compiler\nexec sleep 3600\n'


def build_kernels() -> None:
    ninja = Path("build/ninja").absolute()
    ninja.parent.mkdir()
    ninja.write_text(NINJA)
    ninja.chmod(0o755)
    os.environ["PATH"] = f"{ninja.parent}:{os.environ['PATH']}"
    load_inline("kernels", "int one() { return 1; }", functions=["one"], build_directory=str(ninja.parent))


train(build_kernels)
