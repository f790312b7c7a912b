"""PyTorch Lightning. Local rank 0 is the user's own process, and starts the others as its children."""

from gpudoctor.causes.entry import FrameSign
from gpudoctor.causes.remedy import Remedy
from gpudoctor.frameworks.registry.entry import FinishLine, Frames, Framework, Precedence, RankVariables

FRAMEWORK = Framework(
    rank_variables=(
        RankVariables(
            local_rank="LOCAL_RANK",
            world_size="WORLD_SIZE",
            node_rank="NODE_RANK",
            precedence=Precedence.LAST_RESORT,
        ),
    ),
    packages=("lightning", "pytorch_lightning"),
    waits={"checkpoint-wait": (FrameSign("", "_atomic_save"),)},
    finish_lines=(FinishLine("trainer.fit` stopped"),),
    gpu_lines=("GPU available: True",),
    remedies={
        "collective-mismatch": (
            Remedy(
                condition="it is in self.log",
                path=r"lightning/(pytorch/)?core/module\.py$",
                functions="log log_dict",
                text="With sync_dist=True, call self.log on every rank. To log on one rank, drop sync_dist and pass "
                "rank_zero_only=True.",
            ),
        )
    },
    activities={"evaluating": (Frames(r"loops/evaluation_loop\.py$"),)},
)
