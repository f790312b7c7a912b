"""Run by the user's own Python, as `-c` text, to say which CUDA packages it has.

It reports twice, so that an `import torch` that hangs or crashes costs only the second report.
"""

import sys

# `-c` puts the current directory first, where a json.py or a torch/ would be imported.
if sys.path[:1] == [""]:
    del sys.path[0]

import importlib.util
import json
import os
import runpy


def report(**facts: object) -> None:
    print("\ngpudoctor-environment " + json.dumps(facts), flush=True)


def package_directories(name: str) -> "list[str]":
    spec = importlib.util.find_spec(name)
    return list(spec.submodule_search_locations or []) if spec else []


def read_version_file(package: str, name: str) -> "dict[str, object]":
    """A package's version module, without the seconds that importing the package takes."""
    for directory in package_directories(package):
        path = os.path.join(directory, name)
        if os.path.isfile(path):
            return runpy.run_path(path)
    return {}


def main() -> None:
    built = read_version_file("torch", "version.py")
    version = built.get("__version__")
    report(
        prefix=sys.prefix,
        wheel_directories=package_directories("nvidia"),
        cupy=read_version_file("cupy", "_version.py").get("__version__"),
        torch={"version": version, "cuda": built.get("cuda")} if version else None,
    )
    cpu_build = version and not built.get("cuda")
    if "--import-torch" not in sys.argv or cpu_build or not importlib.util.find_spec("torch"):
        return
    torch = importlib.import_module("torch")
    # get_arch_list starts the driver in most releases, and is empty where there is no GPU.
    flags = getattr(getattr(torch, "_C", None), "_cuda_getArchFlags", None)
    architectures = (flags() or "").split() if flags else torch.cuda.get_arch_list()
    report(
        torch={"version": str(torch.__version__), "cuda": torch.version.cuda, "architectures": architectures}
    )


if __name__ == "__main__":
    main()
