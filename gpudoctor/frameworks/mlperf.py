"""MLPerf's logging, which marks each event of a run with `:::MLLOG`."""

from gpudoctor.frameworks.registry.entry import FinishLine, Framework

FRAMEWORK = Framework(
    progress_lines=(r'^:::mllog .*"key": "(?:eval_accuracy|block_stop|epoch_stop|train_loss)"',),
    finish_lines=(FinishLine('"run_stop"', r'"run_stop".*"status": "success"', skimmed=True),),
)
