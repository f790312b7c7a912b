"""The options that name a Kubernetes job."""

from typing import Annotated

import typer

from gpudoctor.model.errors import UserError
from gpudoctor.model.pods import PodQuery

K8s = Annotated[
    str | None,
    typer.Option(
        "--k8s", metavar="NAME", help="Look at the pods of this Kubernetes workload, pod or label selector."
    ),
]
Namespace = Annotated[str | None, typer.Option(metavar="NAME", help="With --k8s: the namespace.")]
Context = Annotated[str | None, typer.Option(metavar="NAME", help="With --k8s: kubectl's context.")]
Container = Annotated[
    str | None, typer.Option(metavar="NAME", help="With --k8s: the container.  [default: the one with GPUs]")
]


def pod_query(
    name: str | None, namespace: str | None, context: str | None, container: str | None
) -> PodQuery | None:
    if name:
        return PodQuery(name, namespace, context, container)
    if name is not None or namespace or context or container:
        raise UserError("no Kubernetes job is named", "give --k8s a workload, a pod or a label selector")
    return None
