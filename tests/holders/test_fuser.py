import glob
import os
import shutil
import signal
import subprocess

import pytest

from gpudoctor.cli.fuser_flags import parse_fuser_flags
from gpudoctor.model.errors import UserError
from tests.support.cli import GPUDOCTOR, gpudoctor
from tests.support.holders import alive, start
from tests.support.sandbox import as_nobody, make_node, sandboxed


def streams(*argv, **options):
    done = subprocess.run(argv, stdout=subprocess.PIPE, input=b"n\n" * 20, **options)
    return done.returncode, done.stdout, done.stderr


@pytest.mark.skipif(not shutil.which("fuser"), reason="psmisc's fuser is not installed")
@sandboxed
def test_prints_what_the_real_fuser_prints():
    os.symlink("nvidia0", "/dev/gpu")
    start("gpu(); gpu('/dev/nvidiactl', os.O_RDONLY); map_only(); ready(fork('pt_data_worker'))")
    start("map_only(); gpu('/dev/nvidia-caps/nvidia-cap1'); ready()", prefix=as_nobody())
    start("os.chdir('/dev/nvidia-caps'); gpu('/dev/nvidia-uvm', os.O_PATH); ready()")
    names = [*sorted(glob.glob("/dev/nvidia*")), "/dev/nvidia-caps/nvidia-cap1", "/dev/gpu", "/dev/missing"]

    for words in (names, ["-v", *names], ["-s", *names], ["-ki", *names], ["/dev/nvidia1"], ["/dev/missing"]):
        ours = streams(GPUDOCTOR, "fuser", *words, stderr=subprocess.PIPE)
        assert ours == streams("fuser", *words, stderr=subprocess.PIPE), words
    for words in (["-auv", *names], [*names, "-a", "--user"]):
        ours = streams(GPUDOCTOR, "fuser", *words, stderr=subprocess.STDOUT)
        assert ours == streams("fuser", *words, stderr=subprocess.STDOUT), words


@sandboxed
def test_kill_sends_the_chosen_signal_to_holders_of_that_inode_only():
    [old_node] = start("gpu(); ready()")
    os.unlink("/dev/nvidia0")
    make_node("/dev/nvidia0", 1, 5)
    [declined], [accepted], [other] = (start(f"gpu('/dev/nvidia{n}'); ready()") for n in (0, 0, 1))

    assert gpudoctor("fuser", "-k", "-i", "-TERM", "/dev/nvidia0", input="n\ny\n").returncode == 0
    assert os.waitpid(accepted, 0)[1] == signal.SIGTERM
    assert gpudoctor("fuser", "-k", "/dev/nvidia0").stdout.split() == [str(declined)]
    assert os.waitpid(declined, 0)[1] == signal.SIGKILL
    assert alive(old_node) and alive(other)


@pytest.mark.parametrize(
    ("flag", "number"), [("-9", 9), ("-HUP", 1), ("-SIGTERM", 15), ("-k15", 15), ("-0", 0)]
)
def test_signals(flag, number):
    assert parse_fuser_flags([flag, "/dev/nvidia0"]).signal == number


@pytest.mark.parametrize(
    "word", ["-m", "-km", "-w", "-n", "-4", "-M", "-FOO", "-99", "--mount", "-as", "80/tcp"]
)
def test_other_flags_are_refused(word):
    with pytest.raises(UserError):
        parse_fuser_flags([word, "/dev/nvidia0"])


@sandboxed
def test_a_refusal_signals_nothing_and_exits_as_fuser_does():
    [holder] = start("gpu(); ready()")
    done = gpudoctor("fuser", "-km", "/dev/nvidia0")
    assert (done.returncode, done.stdout) == (1, "")
    assert "-km is not supported" in done.stderr and alive(holder)
