"""A paragraph that says how a fit was made, for a paper or a test report."""

from orthocal.report.explanations import format_transformed_names
from orthocal.report.noise import describe_censoring, describe_noise_method, is_any_form_inferred
from orthocal.results.record import Record
from orthocal.utilities.formatting import format_count, format_fixed_values, format_list

PLUMLEE = (
    "Plumlee, M. (2017). Bayesian calibration of inexact computer models. "
    "Journal of the American Statistical Association 112, 1274–1285."
)
KENNEDY_OHAGAN = (
    "Kennedy, M. C. and O’Hagan, A. (2001). Bayesian calibration of computer models. "
    "Journal of the Royal Statistical Society B 63, 425–464."
)
_KERNEL_LABELS = {"matern32": "Matérn 3/2", "matern52": "Matérn 5/2", "gaussian": "Gaussian"}


def describe_methods(record: Record) -> str:
    """Return a paragraph on the model, the priors, the bias, the noise and the sampling."""
    count = format_count(sum(len(output.measured.measured_rows) for output in record.outputs), "measurement")
    outputs = format_list([output.name for output in record.outputs])
    priors = "; ".join(
        [f"{parameter.name} {parameter.prior_description}" for parameter in record.parameters]
        + [
            f"the noise sd of {output.measured.transformed_name} {output.noise_prior_description}"
            for output in record.outputs
            if output.noise_prior_description
        ]
    )
    fixed = format_list(format_fixed_values(record.fixed_values))
    transformed = format_transformed_names(record)
    subject = "The model" if record.emulation else f"The model ({record.model_description})"
    sentences = [
        f"{subject} was calibrated against {count} of {outputs} by Bayesian inference, "
        f"using orthocal {record.version}.",
        f"The priors were: {priors}.",
        f"We fixed {fixed}." if fixed else "",
        f"The analysis was on the scale of {transformed}." if transformed else "",
        _describe_bias(record),
        _describe_noise(record),
        _describe_emulator(record),
        _describe_sampling(record),
    ]
    return " ".join(filter(None, sentences))


def get_references(record: Record) -> list[str]:
    """Return the works that `describe_methods` cites."""
    if record.bias_kind.is_constrained:
        return [PLUMLEE]
    return [KENNEDY_OHAGAN] if record.bias_kind.has_process else []


def _describe_bias(record: Record) -> str:
    if not record.bias_kind.has_process:
        return "The model was assumed to have no bias."
    process = "a Gaussian process" + (" for each output" if len(record.outputs) > 1 else "")
    if record.kernel.columns:
        process += f" with a {_KERNEL_LABELS[record.kernel.family]} kernel"
    inferred = [
        label
        for prefix, label in (("bias_sd", "standard deviation"), ("lengthscale", "length scale"))
        if any(name.startswith(prefix) for name in record.hyperparameters)
    ]
    settings = f"Its {format_list(inferred)} {'were' if len(inferred) > 1 else 'was'} inferred."
    settings = settings if inferred else "Its hyperparameters were fixed."
    if not record.bias_kind.is_constrained:
        return f"The model’s bias was {process}, independent of the parameters (Kennedy and O’Hagan 2001). {settings}"
    weights = format_list([f"{output.loss_weight:.3g} for {output.name}" for output in record.outputs])
    construction = (
        "minus its projection on" if record.bias_kind.has_tangent else "constrained to be orthogonal to"
    )
    citation = "a variant of Plumlee 2017" if record.bias_kind.has_tangent else "Plumlee 2017"
    return (
        f"The parameters were defined as the {record.loss_description}"
        f"{f', with weights of {weights}' if len(record.outputs) > 1 else ''}. The model’s bias was {process}, "
        f"{construction} the model’s gradient under that loss ({citation}), and the "
        f"posterior was restricted to the loss’s global minimum. {settings}"
    )


def _describe_noise(record: Record) -> str:
    outputs: dict[str, list[str]] = {}
    for output in record.outputs:
        outputs.setdefault(
            output.measured.noise.describe_assumption(is_only_output=len(record.outputs) == 1), []
        ).append(output.name)
    phrases = [
        assumption + (f" for {format_list(names)}" if len(outputs) > 1 else "")
        for assumption, names in outputs.items()
    ]
    correlated = [output.name for output in record.outputs if output.measured.noise.autocorrelation]
    sentences = [
        f"Measurement errors were {'' if correlated else 'independent and '}normal, with {format_list(phrases)}.",
        f"Those of {format_list(correlated)} were the sum of an independent part and an AR(1) process."
        if correlated
        else "",
        "The form of the noise was selected in a pilot fit, and the posterior is conditional on it."
        if is_any_form_inferred(record)
        else "",
        *map(describe_noise_method, record.outputs),
        *describe_censoring(record),
    ]
    return " ".join(filter(None, sentences))


def _describe_emulator(record: Record) -> str:
    if record.emulation is not None:
        runs = format_count(record.emulation.runs - record.emulation.failed, "run")
        if record.emulation.whole is not None:
            runs += " (excluding those that fit far worse than the rest)"
        return (
            f"The model was replaced by a Gaussian-process emulator of {runs}, whose uncertainty is part of "
            "the posterior."
        )
    if record.numerics.has_surrogate:
        return "Near the posterior the model was replaced by a local surrogate, checked against real runs."
    return ""


def _describe_sampling(record: Record) -> str:
    chain_count, draw_count = record.draws[record.parameter_names[0]].shape
    diagnostics = [record.diagnostics[name] for name in record.parameter_names]
    return (
        f"The posterior was sampled by Markov chain Monte Carlo ({chain_count} chains of {draw_count:,} draws, seed "
        f"{record.seed}); over the parameters, the smallest bulk effective sample size was "
        f"{min(diagnostic.ess for diagnostic in diagnostics):,.0f} and the largest R-hat was "
        f"{max(diagnostic.rhat for diagnostic in diagnostics):.3f}."
        f"{'' if record.is_converged else ' The sampler did not converge.'} Intervals are equal-tailed."
    )
