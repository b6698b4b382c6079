"""A step's gradients, with the checks that they are the whole batch's and that no module has lost state.

A check may run the loss again, or raise. In a steady step none does either.
"""

import dataclasses

from fzero.training.algorithm import forward_backward
from fzero.training.batch.consts import check_consts, with_const_shapes
from fzero.training.batch.results import Output, as_numbers, in_batch_order
from fzero.training.combine.checks import check_step, observe
from fzero.training.combine.findings import LOSS, Findings, Way
from fzero.training.combine.join import join
from fzero.training.combine.rerun import NO_EVIDENCE, Evidence, Rerun
from fzero.training.context import StepInputs
from fzero.training.grads.metrics import GradientResult, Observed
from fzero.training.module_state.check import refuse_lost_state
from fzero.training.module_state.watch import BoundModules, ModuleWatch
from fzero.tree import Path


def checked_gradients(inputs: StepInputs, step: int, loss_scale: float) -> GradientResult:
    """The result of `forward_backward`, with its aux joined and with what the checks have found."""
    inputs = with_const_shapes(inputs)
    rank, findings = inputs.rank, inputs.objective.findings
    watch = ModuleWatch(rank, inputs.objective.fn)
    rank.call_state(BoundModules).observer = watch
    result, observed = forward_backward(inputs, step, loss_scale, findings.tries_labels)

    def correct_the_order(findings: Findings) -> Findings:
        """Run again if a bitwise step has sent a gradient that was not complete, and from now on hold each longer."""
        nonlocal inputs, result, observed
        if not observed.is_out_of_order:
            return findings
        findings = dataclasses.replace(findings, holds_gradients=True)
        inputs = inputs._replace(objective=inputs.objective._replace(findings=findings))
        result.grads.clear()
        result, observed = forward_backward(inputs, step, loss_scale, observed.weighed.by_labels)
        return findings

    def correct_the_weights(findings: Findings) -> Findings:
        """Run again if the step guessed wrongly whether the microbatches are weighted by labels or by rows."""
        nonlocal result, observed
        weighed = observed.weighed
        if not weighed.has_labels:
            return findings
        by_labels = weighed.labels_agree and findings.ways.get(LOSS) is not Way.BY_ROWS
        if by_labels != weighed.by_labels and (weighed.labels_matter or inputs.objective.config.bitwise):
            result.grads.clear()
            result, observed = forward_backward(inputs, step, loss_scale, by_labels)
        return dataclasses.replace(findings, tries_labels=by_labels)

    findings = check_consts(inputs, findings, has_collectives=observed.has_collectives, grad_enabled=True)
    findings = correct_the_weights(findings)
    if observed.microbatch_count > 1:
        findings = check_step(findings, observed, lambda asked: _investigate(inputs, observed, asked))
        findings = correct_the_weights(findings)
    findings = correct_the_order(findings)
    aux = as_numbers(join(observed.outputs, "aux", findings.ways))

    if watch.needs_check:
        refuse_lost_state(inputs)
    watch.count_step()
    return result._replace(aux=aux, findings=findings)


def _investigate(inputs: StepInputs, observed: Observed, asked: set[Path]) -> tuple[Evidence, list[Output]]:
    """Run the loss on parts of a microbatch, to see how the values at `asked` depend on its rows."""
    title = "a check of the loss"
    everyone = inputs.rank.checker.barrier(title, observed.own_outputs)
    outputs = in_batch_order(inputs.rank.grid, inputs.local_batch, everyone)
    if observed.has_collectives:  # which a rank cannot run on rows of its own choice
        return NO_EVIDENCE, outputs
    rerun = Rerun(inputs._replace(tangents={}), title, observe, grad_enabled=True)
    return rerun.gather_evidence(asked, replay=True), outputs
