"""A rank waits on a queue for a helper process that is itself stuck."""

import multiprocessing
import time

from gpudoctor.demo.programs.loop import train


def score_samples() -> None:
    time.sleep(3600)


def collect_scores() -> None:
    context = multiprocessing.get_context("fork")
    scores = context.Queue()
    context.Process(target=score_samples).start()
    scores.get()


train(collect_scores)
