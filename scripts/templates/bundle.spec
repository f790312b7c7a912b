# PyInstaller's recipe for the bundle. scripts/bundle.py runs it, and names the folder of packages.
import os

from PyInstaller.utils.hooks import collect_data_files, collect_submodules, copy_metadata

packages = os.environ["BUNDLE_PACKAGES"]

analysis = Analysis(
    [os.path.join(SPECPATH, "bundle_entry.py")],
    binaries=[(os.path.join(packages, "bin", "py-spy"), ".")],
    # Sources too: jobs import injob/ and the demo's programs, and frameworks/ is found by listing it.
    datas=[
        *collect_data_files("gpudoctor", include_py_files=True, excludes=["**/__pycache__"]),
        *copy_metadata("gpudoctor"),
    ],
    hiddenimports=[
        *collect_submodules("gpudoctor", filter=lambda name: ".programs." not in name and ".boot" not in name),
        *collect_submodules("rich"),
    ],
    excludes=["torch", "numpy", "tkinter", "readline", "setuptools", "sqlite3"],
)
EXE(PYZ(analysis.pure), analysis.scripts, analysis.binaries, analysis.datas, name="gpudoctor", strip=True)
