"""`train` as one task of Estimator's parameter-server training. See docs/cluster.md."""

import os
from typing import Any

from ctr_estimator.cluster.heartbeats import ChiefHeartbeats, MemberHeartbeats
from ctr_estimator.cluster.tasks import Cluster
from ctr_estimator.config import Config
from ctr_estimator.system.console import Console
from feature_builder.errors import InputError


def train(
    cluster: Cluster, config: Config, console: Console, *, overwrite: bool = False
) -> dict[str, Any] | None:
    """Play this process's role to the end of the run. The chief alone returns a summary."""
    from ctr_estimator.data.logs import with_labels_of_log
    from ctr_estimator.run.placement import check_outside  # which imports Arrow

    config = with_labels_of_log(config)
    for is_asked, what in (
        (config.spec.is_blend, f"--model {config.model}"),
        (config.time_limit, "--time-limit"),
        (config.has_label_models, "a run with several labels, [labels] or --train-only"),
    ):
        if is_asked:
            raise InputError(f"{what} trains on one machine only. Unset TF_CONFIG.")
    check_outside(config.directory, [*config.data, *config.valid, *config.test])
    # Estimator reads it too, and would place ops on a job "master" that no server has.
    os.environ["TF_CONFIG"] = cluster.tf_config()
    # Each task's heartbeat starts before it imports TensorFlow, which takes seconds.
    if cluster.task.role == "chief":
        with ChiefHeartbeats(config.directory, cluster, config.cluster_timeout) as chief_heartbeats:
            from ctr_estimator.cluster.chief import lead

            return lead(chief_heartbeats, config, console, overwrite=overwrite)
    with MemberHeartbeats(config.directory, cluster, config.cluster_timeout) as heartbeats:
        from ctr_estimator.cluster import members

        roles = {
            "worker": members.work,
            "ps": members.hold_tables,
            "evaluator": members.follow_checkpoints,
        }
        roles[cluster.task.role](heartbeats, console)
    console.say(f"{cluster.task} has finished.")
    return None
