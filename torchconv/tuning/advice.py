"""Words the error for a problem that nothing can run: the cause, and a change that would work."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torchconv.errors import OverLimit, UnsupportedError
from torchconv.policy import Policy, default_accumulate, default_precision
from torchconv.problem import Problem, user_direction
from torchconv.spelling import CLASSIC_ALGORITHMS
from torchconv.tuning.survey import Survey

_MOST_CAUSES = 4


def unsupported(survey: Survey) -> UnsupportedError:
    problem, policy = survey.problem, survey.policy
    demands = ", ".join(_spell(problem, *demand) for demand in _demands(problem, policy).items())
    lines = [f"Cannot run {problem}" + (f" with {demands}." if demands else ".")]
    lines += [f"  {name}: {cause}" for cause, name in _causes(survey).items()][:_MOST_CAUSES]
    if remedies := [_spell(problem, *remedy) for remedy in _remedies(survey)]:
        lines.append(f"It runs with any one of these changes: {'; '.join(remedies)}.")
    elif demands:
        lines.append("No change of a single option makes it run; leave more of them at 'auto'.")
    return UnsupportedError("\n".join(lines))


def least_workspace(survey: Survey) -> int | None:
    """The least that any plan wanted, of those refused for the limit alone."""
    wants = (refusal.wanted for _, refusal in survey.refusals if isinstance(refusal, OverLimit))
    return min(wants, default=None)


def _causes(survey: Survey) -> dict[str, str]:
    """Each distinct cause with a candidate that met it, those nearest to running first."""
    causes: dict[str, str] = {}
    least = least_workspace(survey)
    for name, refusal in sorted(survey.refusals, key=lambda r: not isinstance(r[1], OverLimit)):
        if survey.policy.algorithm or getattr(refusal, "wanted", least) == least:
            causes.setdefault(str(refusal), name)
    return causes


def _defaults(problem: Problem, policy: Policy) -> dict[str, Any]:
    tf32 = policy.torch_flags.tf32 and policy.tensor_cores is not False
    return {
        "algorithm": None,
        "layout": None,
        "precision": default_precision(problem, tf32),
        "accumulate": default_accumulate(policy.precision),
        "tensor_cores": None,
        "workspace_limit": None,
        "deterministic": False,
    }


def _demands(problem: Problem, policy: Policy) -> dict[str, Any]:
    defaults = _defaults(problem, policy)
    return {
        name: getattr(policy, name) for name in defaults if getattr(policy, name) != defaults[name]
    }


def _remedies(survey: Survey) -> Iterator[tuple[str, Any]]:
    """For each option, the nearest value under which a plan has been built."""
    problem, policy = survey.problem, survey.policy
    demands, defaults = _demands(problem, policy), _defaults(problem, policy)
    values = {name: [defaults[name]] for name in demands}
    if policy.algorithm:
        # From the back, so that implicit_precomp_gemm comes before the slower implicit_gemm.
        direct = [n for n in CLASSIC_ALGORITHMS[problem.direction] if n.startswith(("imp", "algo"))]
        values["algorithm"][:0] = reversed(direct)
    if least := least_workspace(survey):
        values["workspace_limit"] = [least]
    if policy.accumulate == "float16" and policy.precision != "float16":
        values["precision"] = ["float16"]
    elif policy.tensor_cores and policy.precision == "float32":
        values["precision"] = ["tf32"]

    for name, alternatives in values.items():
        for value in alternatives:
            changed = replace(policy, **{name: value})
            if name == "precision" and "accumulate" not in demands:
                changed = replace(changed, accumulate=default_accumulate(value))
            trial = Survey(problem, changed)
            if any(trial.likeliest(trial.workspace_limit())):
                yield name, "auto" if value == defaults[name] and value is not False else value
                break


def _spell(problem: Problem, name: str, value: object) -> str:
    direction = user_direction(problem.direction, problem.transposed)
    if name in ("algorithm", "accumulate") and direction != "forward":
        value = {direction: value}
    return f"{name}={'unlimited' if value == float('inf') else value!r}"
