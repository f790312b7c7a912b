"""Ray. Ray Train sets torch's own variables in each worker, after it has started."""

from gpudoctor.causes.entry import FrameSign
from gpudoctor.frameworks.registry.entry import FinishLine, Framework
from gpudoctor.frameworks.registry.patterns import NUMBER

FRAMEWORK = Framework(
    weak_launch_variables=("RAY_JOB_ID",),  # A worker that Ray started ahead of time carries no job's id.
    launcher_names=("raylet",),
    part_titles=("ray::",),
    idle_titles=("ray::IDLE$",),
    packages=("ray",),
    waits={"ipc-wait": (FrameSign(r"ray/_private/worker\.py$", "main_loop get_objects wait", idle=True),)},
    log_prefixes=(
        rf"\([\w.:<> -]{{0,80}}?pid=(?P<pid>{NUMBER})(?:, ip=(?P<host>[\d.]+))?\)",
        r"\((?:raylet|autoscaler)[^)]{0,60}\)",
    ),
    finish_lines=(FinishLine("job succeeded"),),
)
