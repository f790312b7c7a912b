"""Programs that never hang, and mostly look as if they might. Each is cheap, so that several can run at once."""

from typing import NamedTuple


class HealthyJob(NamedTuple):
    source: str
    ranks: int = 0  # Under torchrun. With none it is a plain script, and needs no torch.
    beside: str | None = None  # A server or client that is no part of the job, and starts first.


PRELUDE = '''\
import itertools, os, sys, threading, time
PORT = 8000  # Each job has a network of its own.
RANK = int(os.environ.get("RANK", 0))

def ready():
    open(f"ready-{RANK}", "w").close()

def work(seconds):
    """Compute for about a tenth of the time, as a host that feeds a GPU does."""
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        sum(range(250_000))
        time.sleep(0.04)
'''
_JOINED = """
import torch, torch.distributed as dist
torch.set_num_threads(1)
dist.init_process_group("gloo")
"""
_BUSY_SERVER = """
import http.server
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        work(15)
        self.send_response(200); self.end_headers()
server = http.server.ThreadingHTTPServer(("127.0.0.1", PORT), Handler)
ready(); server.serve_forever()
"""
_CLIENT = """
import contextlib, urllib.request
ready()
while True:
    with contextlib.suppress(OSError):
        urllib.request.urlopen(f"http://127.0.0.1:{PORT}/generate").read()
    time.sleep(0.1)
"""
_SLOW_SENDER = """
import socket
server = socket.create_server(("127.0.0.1", PORT)); ready()
link, _ = server.accept(); link.recv(4096)
link.sendall(b"HTTP/1.0 200 OK\\r\\n\\r\\n")
while True:
    link.sendall(bytes(2000)); time.sleep(0.3)
"""
_EVALUATING_RANK = """
def evaluate():
    work(20)
ready()
while True:
    dist.all_reduce(torch.ones(4))
    if RANK == 0:
        evaluate()
    dist.barrier()
"""
_DDP = """
class Samples:
    def __len__(self): return 100_000
    def __getitem__(self, index):
        work(0.3)
        return torch.randn(8)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
for batch in torch.utils.data.DataLoader(Samples(), batch_size=16, num_workers=1):
    model(batch).sum().backward(); ready()
"""
_SAVING_RANK = """
class SlowDisk:
    file = open("checkpoint.pt", "wb", buffering=0)
    def write(self, data):
        for start in range(0, len(data), 16384):
            self.file.write(data[start:start + 16384]); time.sleep(0.1)
    def flush(self): self.file.seek(0)
ready()
while True:
    if RANK == 0:
        torch.save(torch.zeros(600_000), SlowDisk())
    dist.barrier()
"""

JOBS = {
    "training in a thread": HealthyJob("""
def train():
    for step in itertools.count():
        work(1)
trainer = threading.Thread(target=train); trainer.start(); ready(); trainer.join()
"""),
    "a producer thread at work": HealthyJob("""
import queue
batches = queue.Queue(2)
def produce():
    while True:
        work(9); batches.put(1)
threading.Thread(target=produce).start(); ready()
while True: batches.get()
"""),
    "multiprocessing.Pool": HealthyJob("""
import multiprocessing
ready()
while True:
    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.map(work, [3, 11, 1])
"""),
    "a pool of threads": HealthyJob("""
from concurrent.futures import ThreadPoolExecutor, wait
ready()
with ThreadPoolExecutor(3) as pool:
    while True: wait([pool.submit(work, seconds) for seconds in (1, 8)])
"""),
    "an executor under asyncio": HealthyJob("""
import asyncio, concurrent.futures
async def main():
    with concurrent.futures.ProcessPoolExecutor(2) as pool:
        while True: await asyncio.get_running_loop().run_in_executor(pool, work, 10)
if __name__ == "__main__":
    ready(); asyncio.run(main())
"""),
    "joblib": HealthyJob("""
from joblib import Parallel, delayed
ready()
while True: Parallel(2)(delayed(work)(seconds) for seconds in (2, 12))
"""),
    "a polled child": HealthyJob("""
import subprocess
if sys.argv[1:]: sys.exit(work(12))
ready()
while True:
    child = subprocess.Popen([sys.executable, __file__, "convert"])
    while child.poll() is None: time.sleep(5)
"""),
    "a shell that runs short commands": HealthyJob("""
import subprocess
ready()
subprocess.run("while :; do head -c 300000 /dev/urandom | gzip > shard.gz; sleep 0.3; done", shell=True)
"""),
    "a lock whose holder works": HealthyJob(
        """
import fcntl
ready()
with open("../cache.lock", "w") as lock: fcntl.flock(lock, fcntl.LOCK_EX)
""",
        beside="""
import fcntl
lock = open("../cache.lock", "w"); fcntl.flock(lock, fcntl.LOCK_EX); ready(); work(86400)
""",
    ),
    "a client of a busy server": HealthyJob(_CLIENT, beside=_BUSY_SERVER),
    "a busy server": HealthyJob(_BUSY_SERVER, beside=_CLIENT),
    "an idle ZeroMQ server": HealthyJob("""
import asyncio, multiprocessing, zmq
def engine():
    inbox = zmq.Context().socket(zmq.PULL); inbox.bind(f"tcp://127.0.0.1:{PORT + 1}"); ready()
    while True: inbox.recv()
async def serve():
    server = await asyncio.start_server(print, "127.0.0.1", PORT)
    multiprocessing.get_context("fork").Process(target=engine).start()
    await server.serve_forever()
asyncio.run(serve())
"""),
    "an idle notebook": HealthyJob("""
from ipykernel.kernelapp import IPKernelApp
os.environ.update(IPYTHONDIR="ipython", JUPYTER_RUNTIME_DIR="jupyter")
kernel = IPKernelApp.instance()
kernel.initialize([]); ready(); kernel.start()
"""),
    "a slow download": HealthyJob(
        """
import urllib.request
ready(); urllib.request.urlretrieve(f"http://127.0.0.1:{PORT}/weights", "weights")
""",
        beside=_SLOW_SENDER,
    ),
    "a slow import": HealthyJob("""
for number in range(3000):  # Each naps, as on a slow network file system.
    with open(f"part{number}.py", "w") as part: part.write("import time; time.sleep(0.4)")
with open("library.py", "w") as library: library.writelines(f"import part{n}\\n" for n in range(3000))
ready()
import library
"""),
    "steps that only a log shows": HealthyJob("""
ready()
for number in itertools.count():
    print(f"step {number} loss {1 / (number + 1):.4f}", flush=True); time.sleep(5)
"""),
    "a background upload at exit": HealthyJob("""
def upload():
    with open("/dev/zero", "rb", 0) as source, open(os.devnull, "wb", 0) as sink:
        while True: sink.write(source.read(65536)); time.sleep(0.2)
threading.Thread(target=upload).start(); ready()
"""),
    "DDP with slow input": HealthyJob(_JOINED + _DDP, ranks=2),
    "evaluation on rank 0": HealthyJob(_JOINED + _EVALUATING_RANK, ranks=2),
    "a slow checkpoint": HealthyJob(_JOINED + _SAVING_RANK, ranks=2),
}
