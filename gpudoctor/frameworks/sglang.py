"""SGLang. It has copies of vLLM's communicators, whose signs are in vllm.py."""

from gpudoctor.causes.entry import FrameSign
from gpudoctor.frameworks.registry.entry import Framework, RankTitle
from gpudoctor.frameworks.registry.patterns import NUMBER, STAMP

FRAMEWORK = Framework(
    rank_titles=(RankTitle("sglang", "scheduler"),),
    engine_titles=("sglang::",),
    waits={"ipc-wait": (FrameSign(r"sglang/", "recv_requests", idle=True),)},
    log_prefixes=(rf"\[{STAMP}(?: TP(?P<rank>{NUMBER})(?: EP\d+)?|(?: [A-Z]{{2,4}}\d+)+)\]:?",),
    progress_lines=(r"\(token/s\): [1-9]",),
)
