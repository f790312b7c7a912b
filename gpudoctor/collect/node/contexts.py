"""Look at the CUDA contexts of a node, or of one job."""

from gpudoctor.collect.node.holders import add_with_relatives, survey_node
from gpudoctor.diagnose.holders.contexts import judge_contexts
from gpudoctor.diagnose.holders.describe import describe_holders
from gpudoctor.model.contexts import Contexts
from gpudoctor.model.errors import UserError
from gpudoctor.probes.deadline import leftover_gaps
from gpudoctor.probes.proc.procfs import ProcFs


def find_contexts(pid: int | None) -> Contexts:
    process = None if pid is None else ProcFs().process(pid)
    if pid is not None and (process is None or process.dead):
        raise UserError(f"there is no process {pid}", "leave the pid out to see every job")
    survey, driver = survey_node()
    if process and process.pid not in survey.table:
        add_with_relatives(survey, [process])
    result = judge_contexts(describe_holders(survey, driver), survey, driver, pid)
    result.gaps += leftover_gaps()
    return result
