"""Inference engines that have lost their front end, and those that only seem to have."""

import socket
import sys

import pytest

from tests.support.cli import gpudoctor_json
from tests.support.holders import alive, by_pid, holders, kill, launch, program, start
from tests.support.sandbox import sandboxed

SERVER = """
import asyncio, multiprocessing, socket

def worker():
    name("VLLM::Worker_TP0"); gpu(); ready(os.getppid()); rest()

def engine(method, setup):
    name("VLLM::EngineCore"); gpu()
    exec(setup, globals())
    multiprocessing.get_context(method).Process(target=worker).start()
    asyncio.run(asyncio.sleep(1000)) if "serves" in setup else rest()

if __name__ == "__main__":
    multiprocessing.get_context(sys.argv[1]).Process(target=engine, args=sys.argv[1:]).start()
    rest()
"""


def start_server(folder, method="spawn", setup="pass"):
    """The pids of a front end, its engine and the engine's worker."""
    script = folder / "serve.py"
    script.write_text(program(SERVER).removesuffix("rest()\n"))
    worker, engine = launch([sys.executable, "-S", str(script), method, setup])
    return holders()[engine]["parent"], engine, worker


def reaped():
    return by_pid(gpudoctor_json("reap", "--yes")["targets"]).keys()


@pytest.mark.parametrize("method", ["fork", "spawn"])
@sandboxed
def test_an_engine_is_spared_while_its_front_end_lives_and_reaped_after(tmp_path, method):
    front_end, engine, worker = start_server(tmp_path, method)
    assert not reaped()
    kill(front_end)
    assert reaped() == {engine, worker}
    assert not alive(engine) and not alive(worker)


@pytest.mark.parametrize("family", ["AF_INET", "AF_UNIX"])
@sandboxed
def test_an_engine_that_is_connected_to_another_front_end_is_spared(tmp_path, family):
    with socket.socket(getattr(socket, family)) as listener:
        listener.bind(("127.0.0.1", 0) if family == "AF_INET" else "/dev/shm/front")
        listener.listen()
        setup = f"link = socket.socket(socket.{family}); link.connect({listener.getsockname()!r})"
        launcher, engine, _ = start_server(tmp_path, setup=setup)
        with listener.accept()[0]:
            kill(launcher)
            assert not reaped() and holders()[engine]["standing"] == "doubtful"


@pytest.mark.parametrize("setup", ["port = socket.create_server(('127.0.0.1', 0))", "'serves'"])
@sandboxed
def test_an_engine_that_takes_requests_itself_is_spared(tmp_path, setup):
    launcher, engine, _ = start_server(tmp_path, setup=setup)
    kill(launcher)
    assert not reaped() and alive(engine)


@sandboxed
def test_an_engine_that_was_started_on_its_own_is_spared():
    code = "name('VLLM::EngineCore'); gpu(); ready()"
    [detached] = start(code, prefix=["sh", "-c", '"$@" &', "sh"])
    [daemon] = start(f"os.fork() and os._exit(0); os.setsid(); os.fork() and os._exit(0); {code}")
    assert not reaped() and alive(detached) and alive(daemon)


@sandboxed
def test_a_joblib_worker_whose_parent_has_died_is_doubtful():
    work = "import joblib; joblib.Parallel(2)([joblib.delayed(exec)(sys.argv[1], {})])"
    [worker] = launch([sys.executable, "-c", program(work), program("gpu(); ready()")])
    assert holders()[worker]["standing"] == "live"
    kill(holders()[worker]["parent"])
    assert holders()[worker]["standing"] == "doubtful"
