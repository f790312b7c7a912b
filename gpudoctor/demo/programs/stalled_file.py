"""A rank appends to a metrics file that never opens."""

import os

from gpudoctor.demo.programs.loop import train


def append_metrics() -> None:
    os.mkfifo("metrics.csv")
    with open("metrics.csv", "a") as metrics:
        metrics.write("loss\n")


train(append_metrics)
