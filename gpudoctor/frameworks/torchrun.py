"""torchrun, and the older torch.distributed.launch. They number ranks with torch's own variables."""

from gpudoctor.causes.entry import FrameSign
from gpudoctor.frameworks.registry.entry import Frames, Framework

RUN_ID = "TORCHELASTIC_RUN_ID"
ERROR_FILE = (
    "TORCHELASTIC_ERROR_FILE"  # FOLDER/attempt_N/LOCAL_RANK/error.json, with a folder for each torchrun.
)

FRAMEWORK = Framework(
    launch_variables=(RUN_ID,),
    other_variables=(ERROR_FILE,),
    launcher_names=("pt_elastic", "torchrun"),
    launcher_modules=(r"torch\.distributed\.(?:run|launch)",),
    waits={
        "rendezvous-wait": (
            FrameSign(r"elastic/rendezvous/"),
            FrameSign(r"elastic/agent/server/api\.py$", "_rendezvous"),
        ),
    },
    launcher_frames=(Frames(r"torch/distributed/(run|launch|launcher/api|elastic/agent/.*)\.py$"),),
    log_prefixes=(
        r"\[(?P<host>[A-Za-z][\w.-]{0,60}):(?P<local_rank>\d{1,2})\]:",
        r"\[[a-z_]{1,30}(?P<local_rank>\d{1,2})\]:",  # [default0]:
        r" {1,8}(?=\[(?:rank|default)\d)",
    ),
    launcher_banners=("setting omp_num_threads environment variable for each",),
)
