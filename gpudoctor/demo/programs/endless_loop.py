"""One rank draws samples until it finds one that does not exist."""

import random

from gpudoctor.demo.programs.loop import train


def pick_negative() -> int:
    labels = [1] * 8
    while True:
        index = random.randrange(len(labels))
        if labels[index] != labels[0]:
            return index


train(pick_negative)
