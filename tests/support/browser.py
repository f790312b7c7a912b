"""Load a page in headless Chromium, kept off the network."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

_OFFLINE = [
    "--host-resolver-rules=MAP * ~NOTFOUND", "--no-proxy-server", "--disable-background-networking",
    "--disable-component-update", "--disable-default-apps", "--disable-extensions", "--disable-sync",
    "--no-first-run", "--no-pings",
]  # fmt: skip


def chromium(page, *flags, dark=False, size=(1100, 900)):
    names = ("chromium", "google-chrome", "chromium-browser")
    program = next(filter(None, map(shutil.which, names)), None) or pytest.skip("no Chromium on PATH")
    command = [
        program, "--headless", "--disable-gpu", *_OFFLINE, *(["--no-sandbox"] if os.geteuid() == 0 else []),
        f"--user-data-dir={page.parent / 'profile'}", f"--window-size={size[0]},{size[1]}",
        f"--blink-settings=preferredColorScheme={0 if dark else 1}", *flags, page.as_uri(),
    ]  # fmt: skip
    done = subprocess.run(command, capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stderr
    return done.stdout


def inspect(pages, function, *, dark=False):
    """What a JavaScript `function(document)` returns for each of some pages in one folder.

    The pages forbid scripts, so it runs in another that frames them.
    """
    frames = "".join(f'<iframe width="1060" height="900" src="{page.name}"></iframe>' for page in pages)
    harness = pages[0].with_name("harness.html")
    harness.write_text(
        f"<!doctype html>{frames}<pre id=answer></pre><script>onload = () => answer.textContent = JSON.stringify("
        f"[...document.querySelectorAll('iframe')].map(frame => ({function})(frame.contentDocument)))</script>"
    )
    dom = chromium(harness, "--allow-file-access-from-files", "--dump-dom", dark=dark)
    return json.loads(html.unescape(re.search(r'<pre id="answer">(.*?)</pre>', dom, re.DOTALL)[1]))
