"""Whether reference answers will stand between a wrong device and its users."""

from typing import NamedTuple

from launcher.plan.finding import Finding, warn
from launcher.plan.host import Memory
from launcher.plan.memory import reference_shortfall
from launcher.settings.options import Options, origin_of
from shard.artifact.integrity import ANSWERS, COMPILED
from shard.checkpoint.opening import Checkpoint


class AnswerPlan(NamedTuple):
    is_checked: bool
    warning: Finding | None = None


def plan_answers(
    options: Options, checkpoint: Checkpoint, memory: Memory | None, exporting: bool
) -> AnswerPlan:
    """`memory` is that of the host which would compute them, where it is known."""
    if options.asked("check_answers") is False:
        effect = "none are stored" if exporting else "a device that computes wrongly will serve"
        return AnswerPlan(
            False, warn(f"they are off (from {origin_of(options, 'check_answers')}), so {effect}")
        )
    stored = checkpoint.manifest.files if checkpoint.manifest and not exporting else ()
    if f"{COMPILED}/{ANSWERS}" in stored:
        return AnswerPlan(True)
    if shortfall := reference_shortfall(checkpoint.spec, memory):
        fix = "run `neuron-shard export` on a host with more memory, and serve the result."
        return AnswerPlan(False, warn(f"{shortfall}, so the graphs are not held to it", fix))
    if stored and (options.sagemaker or (options.instance_type or "").startswith("ml.")):
        cost = "the artifact has none, and computing them adds minutes to each start on SageMaker"
        return AnswerPlan(True, warn(cost, "export it again with `neuron-shard export THIS_ARTIFACT`."))
    return AnswerPlan(True)
