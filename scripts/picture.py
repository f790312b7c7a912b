"""Draw the README's picture from a real run of the first demo scenario: `python -m scripts.picture`."""

import io
import os
import re
from pathlib import Path

from rich.text import Text

from gpudoctor.collect.live.observe import Look, observe
from gpudoctor.demo.launch import running
from gpudoctor.demo.scenarios import SCENARIOS
from gpudoctor.diagnose.verdict.judge import judge
from gpudoctor.render.report import print_report
from gpudoctor.render.terminal import Screen

PICTURE = Path(__file__).parent.parent / "docs" / "why-hang.svg"


def main() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"  # Or torchrun's notice about it is the job's last output.
    screen = Screen(io.StringIO())
    screen.record, screen.width = True, 104
    with running(SCENARIOS["stalled-worker"]) as pid:
        screen.print(Text(f"$ gpudoctor why-hang {pid}", "bold"))
        print_report(screen, judge(observe(pid, Look())[0]))
    without_web_fonts = re.sub(r"@font-face \{.*?\}", "", screen.export_svg(title=""), flags=re.DOTALL)
    PICTURE.write_text(without_web_fonts)


if __name__ == "__main__":
    main()
