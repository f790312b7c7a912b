"""`gpudoctor run` puts this folder on PYTHONPATH, so every Python of the job imports this file first.

It arms the process without needing gpudoctor installed there, then steps aside for the sitecustomize
that it hides. The syntax suits any Python: a job's scripts may call a very old one.
"""

import os
import sys

_boot = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _boot]

if sys.hexversion >= 0x03080000 and "_gpudoctor_injob" not in sys.modules:
    _package = sys.modules["_gpudoctor_injob"] = type(sys)("_gpudoctor_injob")
    _package.__path__ = [os.path.dirname(_boot)]
    _had_resource = "resource" in sys.modules
    try:
        __import__("_gpudoctor_injob.arming").arming.arm()
    except Exception as error:  # The job, and its own sitecustomize, must run all the same.
        sys.stderr.write("gpudoctor: this Python runs unarmed: " + repr(error) + "\n")
    if not _had_resource:  # A job may well have a module of that name beside its script.
        sys.modules.pop("resource", None)

_ours = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")
except ImportError as error:
    if getattr(error, "name", "sitecustomize") != "sitecustomize":
        raise
    sys.modules["sitecustomize"] = _ours  # The import in progress expects to find one.
