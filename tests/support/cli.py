"""Run gpudoctor as a user would."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

DATA = Path(__file__).parent.parent / "data"
GPUDOCTOR = str(Path(sys.executable).with_name("gpudoctor"))


def gpudoctor(*arguments, env=None, **options):
    options.setdefault("timeout", 120)
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    done = subprocess.run(
        [GPUDOCTOR, *map(str, arguments)],
        capture_output=True,
        text=True,
        env={**os.environ, "GPUDOCTOR_DEBUG": "1", **(env or {})},
        **options,
    )
    assert 'gpudoctor/cli/main.py", line' not in done.stderr, done.stderr
    return done


def gpudoctor_json(*arguments, **options):
    done = gpudoctor(*arguments, "--json", **options)
    assert done.stdout, done.stderr
    return json.loads(done.stdout)


def wait_until(condition, seconds=90):
    """Poll until `condition()` is true, and return its value."""
    stop = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < stop, f"still waiting for {condition} after {seconds} s"
        time.sleep(0.02)
    return value
