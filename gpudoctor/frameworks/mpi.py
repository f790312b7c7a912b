"""MPI: Open MPI, MVAPICH, and MPICH with its relatives."""

from gpudoctor.causes.entry import FrameSign
from gpudoctor.frameworks.registry.entry import Framework, Precedence, RankVariables
from gpudoctor.frameworks.registry.patterns import NUMBER

FRAMEWORK = Framework(
    rank_variables=(
        RankVariables(
            rank="OMPI_COMM_WORLD_RANK",
            local_rank="OMPI_COMM_WORLD_LOCAL_RANK",
            world_size="OMPI_COMM_WORLD_SIZE",
            local_size="OMPI_COMM_WORLD_LOCAL_SIZE",
            precedence=Precedence.MPI,
        ),
        RankVariables(
            rank="MV2_COMM_WORLD_RANK",
            local_rank="MV2_COMM_WORLD_LOCAL_RANK",
            world_size="MV2_COMM_WORLD_SIZE",
            local_size="MV2_COMM_WORLD_LOCAL_SIZE",
            precedence=Precedence.MPI,
        ),
        RankVariables(
            rank="PMI_RANK",
            local_rank="MPI_LOCALRANKID",
            world_size="PMI_SIZE",
            local_size="MPI_LOCALNRANKS",
            precedence=Precedence.MPI,
        ),
    ),
    launch_variables=("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"),
    launcher_names=(
        "mpirun",
        "mpiexec",
        "mpiexec.hydra",
        "hydra_pmi_proxy",
        "orterun",
        "orted",
        "prterun",
        "prted",
    ),
    waits={
        "rendezvous-wait": (FrameSign("", "MPI_Init_thread PMPI_Init_thread"),),
        "collective-wait": (
            FrameSign("", "MPI_Allreduce MPI_Barrier MPI_Bcast MPI_Allgather"),
            FrameSign("", "PMPI_Allreduce PMPI_Barrier PMPI_Bcast PMPI_Allgather"),
        ),
    },
    log_prefixes=(
        rf"\[(?:[\w.@-]{{1,80}},(?:mpirank:)?)?(?P<task>{NUMBER})(?:,[\w-]+)?\] ?<std(?:out|err)>:",
        r"\[(?P<host>[A-Za-z][\w.-]{0,60}):(?P<pid>\d{3,7})(?: *:\d+(?::\d+)?)?\]",  # Open MPI and UCX.
    ),
)
