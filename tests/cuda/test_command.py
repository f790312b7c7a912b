import os
import shlex
import shutil
import subprocess
import sys
from importlib.metadata import version

import pytest

from tests.support.cli import GPUDOCTOR, gpudoctor, gpudoctor_json
from tests.support.stub_nvml import StubNvml
from tests.support.toolkits import conda, installer, nvcc, runtime

AWKWARD = 'it\'s \\\\ "a" $(exit) `x` *{a,b} #! [bold]é'


@pytest.fixture
def on_path(machine):
    root = installer(machine.root / "cuda", "12.4")
    return root, {"PATH": f"{root}/bin"}


def exported(shell, lines, *names):
    """The values that a real shell has after reading `lines`."""
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    program = f"{lines}{shutil.which('printenv')} {' '.join(names)}"
    return subprocess.run([shell, "-c", program], capture_output=True, text=True).stdout.splitlines()


@pytest.mark.parametrize("shell", ["sh", "bash", "zsh", "fish"])
def test_export_survives_any_name_in_every_shell(machine, shell):
    root = installer(machine.root / AWKWARD, "12.4")
    lines = gpudoctor("cuda-root", "--export", env={"CUDA_HOME": str(root), "PATH": ""}).stdout
    *values, path = exported(shell, lines, "CUDA_HOME", "CUDA_PATH", "CUDAToolkit_ROOT", "CUDACXX", "PATH")
    assert values == [str(root)] * 3 + [f"{root}/bin/nvcc"]
    assert path.startswith(f"{root}/bin:") and "/usr/bin" in path.split(":")


def test_export_cures_what_the_report_found_in_conda(machine):
    conda(machine.root, "12.9")
    machine.set(CPATH="/mine:")
    assert machine.report().findings
    lines = gpudoctor("cuda-root", "--export", env=machine.environment).stdout
    names = [line.removeprefix("export ").partition("=")[0] for line in lines.splitlines()]
    machine.set(**dict(zip(names, exported("sh", lines, *names), strict=True)))
    assert machine.report().findings == []
    assert machine.environment["CPATH"].endswith("/include:/mine") and "PATH" not in names
    assert gpudoctor("cuda-root", "--export", env=machine.environment).stdout == lines


@pytest.fixture
def wheel(machine):
    root = machine.root / "site-packages/nvidia/cu13"
    nvcc(root / "bin", "13.0")
    runtime(root, "13.0", linkable=False)
    return root


def test_export_gives_a_wheel_its_link_libraries_without_touching_it(wheel):
    lines = gpudoctor("cuda-root", "--export", env={"CUDA_HOME": str(wheel), "PATH": ""}).stdout
    [links] = exported("sh", lines, "LIBRARY_PATH")
    assert os.readlink(f"{links}/libcudart.so") == f"{wheel}/lib/libcudart.so.13"
    assert os.listdir(wheel / "lib") == ["libcudart.so.13"]


@pytest.mark.skipif(os.geteuid() != 0, reason="giving a directory away needs root")
def test_root_keeps_its_links_out_of_another_users_cache(wheel, tmp_path):
    (tmp_path / "cache").mkdir()
    os.chown(tmp_path / "cache", 12345, -1)
    done = gpudoctor("cuda-root", "--export", env={"CUDA_HOME": str(wheel), "PATH": ""})
    assert (done.returncode, done.stdout, os.listdir(tmp_path / "cache")) == (2, "", [])
    assert "XDG_CACHE_HOME" in done.stderr


def test_print_answers_despite_a_bad_variable_which_fails_the_report(on_path):
    root, env = on_path
    env["CUDA_HOME"] = "/no/such/\x1b[31m"
    bare, text = gpudoctor("cuda-root", "--print", env=env), gpudoctor("cuda-root", env=env)
    assert (bare.stdout, bare.returncode, text.returncode) == (f"{root}\n", 0, 1)
    assert "CUDA_HOME" in bare.stderr
    assert text.stdout.startswith(f"CUDA 12.4  {root}\n") and "\x1b" not in text.stdout


def test_json_names_the_real_torch(on_path):
    root, env = on_path
    answer = gpudoctor_json("cuda-root", "--python", sys.executable, env=env)
    assert (answer["schema"], answer["root"], answer["candidates"][0]["version"]) == (1, str(root), "12.4")
    assert answer["python"]["torch"]["version"].startswith(version("torch"))


@pytest.mark.parametrize(
    "arguments",
    [["--print", "--json"], ["--python", "/no/python"], ["--python", "/"], ["--python", "python9"]],
)
def test_wrong_usage_is_one_sentence(on_path, arguments):
    done = gpudoctor("cuda-root", *arguments, env=on_path[1])
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)


def test_with_no_toolkit_a_script_gets_nothing_and_status_1():
    private = [shutil.which("unshare") or "unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*private, "true"]).returncode:
        pytest.skip("cannot make a mount namespace")
    installed = gpudoctor_json("cuda-root", env={"PATH": ""})["candidates"]
    hide = "".join(
        f"mount -t tmpfs none {shlex.quote(each['headers'])} && " for each in installed if each["headers"]
    )
    program = f"{hide}PATH= {shlex.quote(GPUDOCTOR)} cuda-root --print"
    done = subprocess.run([*private, "sh", "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert "tried CUDA_HOME" in done.stderr and "conda install" in done.stderr


def test_the_driver_and_gpus_come_from_nvml(machine):
    machine.torch("12.4", "sm_70 sm_80")
    machine.set(CUDA_HOME=installer(machine.root / "cuda", "12.4"), **StubNvml(machine.root).env({}, {}))
    done = gpudoctor("cuda-root", env=machine.environment)
    assert "580.178.04; runs CUDA up to 13." in done.stdout
    assert "error: torch 2.9.0 has no code for NVIDIA H100 80GB HBM3 (sm_90)" in done.stdout
    assert done.returncode == 1
