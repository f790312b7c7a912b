"""Slurm, as the launcher of a job's ranks."""

from gpudoctor.frameworks.registry.entry import FinishLine, Framework, Precedence, RankVariables
from gpudoctor.frameworks.registry.patterns import NUMBER, STAMP

JOB_ID = "SLURM_JOB_ID"
OLD_JOB_ID = "SLURM_JOBID"
CLIENT = "srun"
STEP_DAEMON = "slurmstepd"  # The parent of a step's tasks.

FRAMEWORK = Framework(
    rank_variables=(
        RankVariables(
            rank="SLURM_PROCID",
            local_rank="SLURM_LOCALID",
            world_size="SLURM_STEP_NUM_TASKS",
            precedence=Precedence.SCHEDULER,
            set_for_shells=True,  # A batch script or an interactive allocation is task 0 of one.
        ),
    ),
    launch_variables=(JOB_ID,),
    weak_launch_variables=("SLURM_STEP_ID",),  # A job's agents may be started by separate steps.
    other_variables=(OLD_JOB_ID,),
    launcher_names=(CLIENT, STEP_DAEMON),
    log_prefixes=(
        # srun labels the step daemon's lines as those of the node's first task, whichever task they are about.
        rf" {{0,3}}{NUMBER}:(?= {STEP_DAEMON}| \[{STAMP}\] error: )",
        rf" {{0,3}}(?P<task>{NUMBER}):(?= |$)(?! <?\w+(?:::| as )| main$)",  # Not a Rust backtrace.
    ),
    finish_lines=(FinishLine("completed", r"state[:=] ?completed|^\d+(?:_\d+)?[ |].*\bcompleted[ |]+0:0"),),
)
