"""Libraries that report on a job from the background: TensorBoard, MLflow, Sentry and OpenTelemetry."""

from gpudoctor.frameworks.registry.entry import Framework

FRAMEWORK = Framework(
    helper_threads=(r"event_file_writer\.py:_?run", "mlflow/.*", "sentry_sdk/.*", "opentelemetry/.*"),
)
