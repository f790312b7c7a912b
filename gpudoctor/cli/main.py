"""The entry point. It imports next to nothing, so that Ctrl-C is handled from the first moment."""

import gc
import os
import signal
import sys


def main() -> None:
    # KeyboardInterrupt in the middle of an import may be swallowed, or turned into another error.
    on_ctrl_c = signal.getsignal(signal.SIGINT)
    if on_ctrl_c is signal.default_int_handler:
        signal.signal(signal.SIGINT, lambda signum, _: os._exit(128 + signum))
    gc.disable()  # Imports leave next to no garbage, and looking for it takes a sixth of their time.
    from gpudoctor.cli.memory_guard import guard_memory

    guard_memory("".join(sys.argv[1:2]))
    from gpudoctor.cli.app import run

    def loaded() -> None:
        gc.freeze()
        gc.enable()
        signal.signal(signal.SIGINT, on_ctrl_c)

    try:
        run(loaded)
    finally:
        gc.freeze()  # Or Python would search every object for garbage on its way out.
