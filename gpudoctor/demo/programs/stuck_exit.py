"""A rank runs out of input early, and a thread that is not a daemon keeps it from exiting."""

import queue
import sys
import threading

from gpudoctor.demo.programs.loop import train


def upload_for_ever() -> None:
    queue.Queue[bytes]().get()


def finish() -> None:
    threading.Thread(target=upload_for_ever, name="uploader").start()
    sys.exit()


train(finish)
