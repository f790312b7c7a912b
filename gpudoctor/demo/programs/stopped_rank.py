"""One rank has been sent SIGSTOP."""

import signal

from gpudoctor.demo.programs.loop import train

train(lambda: signal.raise_signal(signal.SIGSTOP))
