"""The sequence of adaptation stages that fits the proposal for θ before any chain runs."""

from dataclasses import replace

from orthocal.sampling.bulk_adaptation import adapt_to_bulk
from orthocal.sampling.importance import AdaptationContext, AdaptationResult
from orthocal.sampling.mixture import Mixture
from orthocal.sampling.probit_adaptation import adapt_in_probit_space, is_shaped_by_limits
from orthocal.sampling.tail_adaptation import adapt_to_tails

# With a probit proposal of more ESS per draw than this, adapting another would cost more than it could save.
_SUFFICIENT_PROBIT_EFFICIENCY = 0.1


def adapt_proposal(context: AdaptationContext, modes: Mixture) -> AdaptationResult:
    """Adapt to the bulk and the tails from `modes`, and start again whenever the target corrects a surrogate."""
    while True:
        result = _select_bulk_proposal(context, modes)
        # A rejection-filtered proposal cannot be pooled, and was fitted to draws from the whole prior.
        if result.proposal.is_normalised:
            result = adapt_to_tails(result)
        target = context.target.revalidate_surrogates(
            result.pooled_sample, modes=modes, hyperparameters=result.context.hyperparameters, rng=context.rng
        )
        if target is context.target:
            return result
        context = replace(context, target=target)


def _select_bulk_proposal(context: AdaptationContext, modes: Mixture) -> AdaptationResult:
    """The probit transform bends a thin ridge that crosses the box, so untransformed coordinates may be better."""
    probit = adapt_in_probit_space(context, modes) if is_shaped_by_limits(context.target, modes) else None
    if probit is None:
        return adapt_to_bulk(context, modes)
    # Where a rejection filter is needed, an unfiltered proposal is far less efficient.
    if probit.efficiency > _SUFFICIENT_PROBIT_EFFICIENCY or not probit.proposal.is_normalised:
        return probit
    untransformed = adapt_to_bulk(context, modes)
    return probit if probit.efficiency > untransformed.efficiency else untransformed
