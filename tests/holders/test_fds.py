import json
import os
import subprocess

import msgspec
import pytest

from gpudoctor.model.holders import Holders
from gpudoctor.probes.holders.devices import GpuDevices
from gpudoctor.probes.holders.scan import _Scanner
from gpudoctor.probes.proc.procfs import ProcFs
from tests.support.cli import gpudoctor, gpudoctor_json, wait_until
from tests.support.holders import by_pid, codes, holders, orphans, start, state
from tests.support.pid_reuse import take_pid
from tests.support.sandbox import NOBODY, as_nobody, make_node, mount, sandboxed
from tests.support.stub_nvml import GIB, client


@sandboxed
def test_finds_the_holders_that_fuser_misses(tmp_path):
    make_node("/dev/nvidia2", 195, 2)
    make_node("/dev/kfd", 1, 5)
    make_node("/dev/dxg", 1, 5)
    make_node(tmp_path / "accelerator", 195, 2)
    own_dev = 'mount -t tmpfs none /dev; mknod /dev/nvidia1 c 1 5; exec "$@"'
    [contained] = start("gpu('/dev/nvidia1'); ready()", prefix=["unshare", "-m", "sh", "-c", own_dev, "sh"])
    [renamed] = start(f"gpu('{tmp_path}/accelerator', os.O_PATH); ready()")
    [recreated] = start("gpu('/dev/nvidiactl'); ready()")
    os.unlink("/dev/nvidiactl")
    make_node("/dev/nvidiactl", 1, 5)
    [headless] = start("""
        import threading
        gpu(); threading.Thread(target=rest).start(); ready(); libc.pthread_exit(0)
    """)
    [unshared] = start("""
        import threading
        threading.Thread(target=lambda: (libc.unshare(0x400), gpu(), ready(), rest())).start()
    """)
    [other_vendors] = start("gpu('/dev/kfd'); gpu('/dev/dxg'); ready()")
    wait_until(lambda: state(headless) == "Z")

    assert {pid: holder["devices"] for pid, holder in holders().items()} == {
        contained: ["/dev/nvidia1"],
        renamed: ["/dev/nvidia2"],
        recreated: ["/dev/nvidiactl"],
        headless: ["/dev/nvidia0"],
        unshared: ["/dev/nvidia0"],
        other_vendors: ["/dev/dxg", "/dev/kfd"],
    }
    by_inode = gpudoctor("fuser", "/dev/nvidia0", "/dev/nvidia1", "/dev/nvidia2", "/dev/nvidiactl")
    assert (by_inode.returncode, by_inode.stdout) == (1, "")


@sandboxed
def test_says_how_each_holds_and_is_not_fooled_by_lookalikes(tmp_path):
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/nvidia0").write_bytes(bytes(4096))
    (tmp_path / "bound").touch()
    mount("--bind", "/dev/nvidia1", tmp_path / "bound")
    [bound] = start(f"gpu('{tmp_path}/bound'); ready()")
    [sparse] = start("fd = gpu(); os.dup2(fd, 900); os.close(fd); ready()")
    [mapper] = start("map_only(); ready()")
    [path_only] = start("gpu(flags=os.O_PATH); ready()")
    start(f"gpu('{tmp_path}/dev/nvidia0'); map_only('{tmp_path}/dev/nvidia0'); gpu('/dev/zero'); ready()")

    access = {pid: holder["access"] for pid, holder in holders().items()}
    assert access == {bound: "fd", sparse: "fd", mapper: "mapping", path_only: "path"}


@sandboxed
def test_finds_holders_among_forks_that_share_their_other_descriptors():
    """The holders have their GPU under a number that their siblings use for a file."""
    _, *found = start("""
        files = [os.open(os.devnull, os.O_RDONLY) for _ in range(300)]
        forks = lambda: [fork() for _ in range(12)]
        forks()
        fd = gpu(); os.dup2(fd, files[7]); os.close(fd)
        holding = forks()
        os.dup2(files[0], files[7])
        forks()
        ready(*holding)
    """)
    assert sorted(holders()) == found


@sandboxed
def test_finds_a_descriptor_on_either_side_of_the_count_of_descriptors():
    """Each has four descriptors. The numbers below four are tried, and the others listed."""
    moves = ["gpu()", *(f"os.dup2(gpu(), {fd}); os.close(3)" for fd in (4, 5, 6))]
    pids = [pid for move in moves for pid in start(f"{move}; ready()")]
    assert sorted(holders()) == pids


@sandboxed
def test_a_holder_is_found_though_its_fork_takes_the_pid_of_the_process_scanned_before():
    scanner = _Scanner(ProcFs(), GpuDevices(ProcFs(), {}), threads=True)
    [cleared] = start("ready()")
    assert scanner.scan(cleared, maps=True) is None
    os.kill(cleared, 9)
    os.waitpid(cleared, 0)
    fds = [os.open("/dev/nvidia1", os.O_RDWR) for _ in range(100)]
    take_pid(cleared)
    [hold] = scanner.scan(os.getpid(), maps=True).holds[os.getpid()]
    assert hold.fds == fds


@sandboxed
def test_filters():
    [first] = start("gpu(); ready()")
    [second] = start("gpu('/dev/nvidia1'); ready()", prefix=as_nobody())
    [capable] = start("gpu('/dev/nvidia-caps/nvidia-cap1'); ready()")

    def pids(*arguments):
        return [int(line) for line in gpudoctor("fds", "--pids", *arguments).stdout.splitlines()]

    assert pids("--gpu", 1) == pids("--user", NOBODY) == [second]
    assert pids("/dev/nvidia0", "/dev/nvidia-caps") == [first, capable]


@sandboxed
def test_gpu_means_nvmls_index_and_not_the_minor(nvml):
    start("gpu(); ready()")
    [on_minor_1] = start("gpu('/dev/nvidia1'); ready()")
    assert list(holders("--gpu", 0, env=nvml.env({"minor": 1}, {"minor": 0}))) == [on_minor_1]


@sandboxed
def test_names_the_dead_owner_and_the_workers_that_pin_its_memory(nvml):
    rank, workers = orphans("gpu(); gpu('/dev/nvidia1'); gpu('/dev/nvidiactl')")
    live, worker = start("gpu(); gpu('/dev/nvidia1'); ready(fork('pt_data_worker'))", env={"RANK": "3"})
    env = nvml.env({"compute": [client(rank, 4708 << 20)]}, {"compute": [client(live, 2 * GIB)]})

    done = gpudoctor("fds", env={**env, "COLUMNS": "160"})
    assert done.returncode == 1
    assert f"4.6 GiB on GPU 0 belongs to dead pid {rank}, pinned by its orphaned workers" in done.stdout
    assert "gpudoctor reap" in done.stdout
    rows = [line.replace("└", "").split()[0] for line in done.stdout.splitlines() if " root " in line]
    assert rows == [str(pid) for pid in (*workers, live, worker)]

    raw = gpudoctor("fds", "--json", env=env).stdout
    result = json.loads(raw)
    assert json.loads(msgspec.json.encode(msgspec.json.decode(raw, type=Holders))) == result
    assert codes(result) == ["leaked-memory", "orphan-holder"]
    assert {pid: (h["role"], h["orphan"], h["memory"]) for pid, h in by_pid(result["holders"]).items()} == {
        **dict.fromkeys(workers, ("dataloader-worker", True, None)),
        live: ("rank", False, 2 * GIB),
        worker: ("dataloader-worker", False, None),
    }


@sandboxed
def test_mig_mps_and_unknown_memory(nvml):
    [sliced], [shared], [unknown] = (start("gpu(); ready()") for _ in range(3))
    env = nvml.env(
        {"slices": [{}, {"compute": [client(sliced, 3 * GIB)]}]},
        {"mps": [client(shared, GIB)], "graphics": [client(shared, GIB)], "compute": [client(unknown, None)]},
    )
    result = gpudoctor_json("fds", env=env)
    found = by_pid(result["holders"])
    assert result["findings"] == []
    assert result["gpus"][0]["memory_used"] == 3 * GIB
    assert [found[pid]["memory"] for pid in (sliced, shared, unknown)] == [3 * GIB, GIB, None]
    assert (found[sliced]["notes"], found[shared]["notes"]) == (["MIG-01c0ffee"], ["MPS client"])


@sandboxed
def test_hostile_names_stay_text_and_the_table_fits():
    start(r"name(b'\x1b[2J[/b]) Z \xff\n'); gpu(); ready(fork())", env={"SLURM_JOB_ID": "4242"})
    start("gpu(); ready() # --token=hunter2hunter2 \x1b]0;owned\x07")
    done = gpudoctor("fds", env={"COLUMNS": "80", "LANG": "C", "LC_ALL": "C"})
    assert done.returncode == 0
    assert done.stdout.isascii() and "\x1b" not in done.stdout and "4242" in done.stdout
    assert max(map(len, done.stdout.splitlines())) <= 80
    assert "hunter2" not in gpudoctor("fds", "--json").stdout


@sandboxed
def test_a_machine_without_a_gpu_gets_one_sentence():
    subprocess.run("rm -r /dev/nvidia*", shell=True, check=True)
    for arguments in (["fds"], ["fds", "/dev/nvidia*"], ["reap"]):
        done = gpudoctor(*arguments)
        assert (done.returncode, done.stdout) == (0, "No GPU devices were found on this machine.\n")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [(["--gpu", "7"], "no GPU 7"), (["--user", "no one"], "no user"), (["/dev/nvdia0"], "does not exist")],
)
@sandboxed
def test_bad_input_gets_one_line(arguments, complaint):
    done = gpudoctor("fds", *arguments)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert complaint in done.stderr


@sandboxed
def test_a_filter_does_not_make_a_held_gpu_look_free():
    start("gpu(); ready()")
    for narrowing in (["--user", NOBODY], ["/dev/nvidia-uvm"]):
        shown = gpudoctor("fds", *narrowing).stdout
        assert "no holder matches" in shown and "no holder seen" not in shown


@sandboxed
def test_devices_go_by_their_names():
    start("gpu(); gpu('/dev/nvidiactl'); ready()")
    assert "  nvidia0, nvidiactl  " in gpudoctor("fds").stdout


@sandboxed
def test_the_usual_gaps_take_one_line_once_there_are_orphans():
    assert "libnvidia-ml.so.1" in gpudoctor("fds").stdout
    _, (first, second) = orphans()
    for command in (["fds"], ["reap", "--dry-run"]):
        shown = gpudoctor(*command).stdout
        assert shown.count("Not seen") == 1 and "GPU memory (no NVML)" in shown
        assert f"each of pids {first} and {second}" in shown
