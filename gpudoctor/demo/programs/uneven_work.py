"""At each step another rank gets the long sequences."""

import random
import time

from gpudoctor.demo.programs.loop import RANK, paced_steps


def attend(tokens: int) -> None:
    time.sleep(tokens / 20_000)


for step in paced_steps():
    attend(4096 if random.Random(step).randrange(3) == RANK else 512)
