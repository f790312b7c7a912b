"""Deaths by the decision of a scheduler or a cloud."""

from gpudoctor.causes.entry import Cause
from gpudoctor.causes.line_sign import LineSign, signs

CAUSES = (
    Cause(
        code="time-limit",
        kind="death",
        title="The job reached its time limit",
        doing="was ended at the job's time limit",
        explanation="The scheduler ended the job because its time was up. Errors after that line are only "
        "the teardown.",
        remedies=(
            "Resume from the last checkpoint; ask for more time, or save on a warning signal (sbatch "
            "--signal=USR1@300).",
            "If the log fell silent long before the limit, the job had hung: run it under `gpudoctor run`.",
        ),
        restart="resubmit",
        restart_reason="the scheduler's time limit was reached",
        fault_of="scheduler",
        lines=(
            *signs(
                "outside",
                "*** JOB 7 ON n1 CANCELLED AT 2026-01-17T06:00:21 «DUE TO TIME LIMIT» ***",
                "«TERM_RUNLIMIT»: job killed after reaching LSF run time limit.",
                "=>> PBS: «job killed: walltime» 86412 exceeded limit 86400",
                "Job was active «longer than specified deadline»",
                "Pod was active on the node «longer than the specified deadline»",
                "The job has «exceeded the maximum execution time» of 360 minutes.",
                "Training job stopped: «MaxRuntimeExceeded»",
                "Job 7 «has exceeded its time limit» and its allocation has been revoked.",
                "«Job has timed out. Ran» 60 minutes out of requested 60 minutes.",
            ),
            LineSign(
                "State: «TIMEOUT» (exit code 0)",
                r"State[:=] ?TIMEOUT|^\d+\S*[ |].*[ |]TIMEOUT(?:[ |]|$)",
                "outside",
            ),
            LineSign(
                "Reason: «DeadlineExceeded»",
                r"(?i)reason\W+DeadlineExceeded|Warning +DeadlineExceeded",
                "outside",
            ),
        ),
    ),
    Cause(
        code="preempted",
        kind="death",
        title="The job was preempted",
        doing="was preempted",
        explanation="The scheduler or the cloud took the job's nodes away, for other work or for "
        "maintenance. Nothing was wrong with the job.",
        remedies=(
            "Resume from the last checkpoint; submit with --requeue, and save a checkpoint on SIGTERM.",
        ),
        restart="yes",
        fault_of="scheduler",
        lines=(
            *signs(
                "outside",
                "*** JOB 5 ON n1 CANCELLED AT 2026-01-01T10:00:00 «DUE TO PREEMPTION» ***",
                "*** JOB 5 ON n1 CANCELLED AT 2026-01-01T10:00:00 «DUE TO JOB REQUEUE» ***",
                "State: «PREEMPTED» (exit code 0)",
                "«TERM_PREEMPT»: job killed after preemption.",
                "Normal   Preempted  2m  default-scheduler  «Preempted by» pod 1f on node gpu-3",
                "«Preempted in order to» admit critical pod",
                "«Preempted to accommodate» a workload (UID: 1f) due to prioritization",
                "Reason: «PreemptionByScheduler»",
                "operationType: «compute.instances.preempted»",
                "Pod was terminated in response to «imminent node shutdown».",
                "Reason: «TerminationByKubelet»",
                "Reason: «EvictionByEvictionAPI»",
                "Reason: «DeletionByTaintManager»",
                "Reason: Evicted",
                "Warning  «SpotInterrupt»ed  node/gpu-3",
            ),
            LineSign(
                "The instance was p«reempt»ed",
                r"(?i)^(?!.*\b(?:if|when|unless|not)\b).*(?:job|node|pod|instance|vm|task"
                r"|worker)\b.{0,40}(?:was|been|being|is|got) preempted"
                r"|(?:received|got|caught) .{0,20}preemption|preemption (?:notice|signal) (?:received"
                r"|detected)",
                "outside",
            ),
            LineSign(
                "S«pot »instance interruption notice received, saving checkpoint",
                r"(?i)spot (?:instance |vm )?(?:interruption|termination|eviction|reclaim)",
                "outside",
            ),
        ),
    ),
)
