"""Words the error for a problem that nothing can run: the cause, and a change that would work."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from torchconv.errors import OverLimit, UnsupportedError
from torchconv.policy import Policy, default_accumulate, default_precision
from torchconv.problem import Problem, user_direction
from torchconv.spelling import CLASSIC_ALGORITHMS
from torchconv.tuning import verify
from torchconv.tuning.survey import Survey

_MOST_CAUSES = 4


def unsupported(survey: Survey) -> UnsupportedError:
    problem, policy = survey.problem, survey.policy
    demands = ", ".join(_spell(problem, *demand) for demand in _demands(problem, policy).items())
    lines = [f"Cannot run {problem}" + (f" with {demands}." if demands else ".")]
    lines += [f"  {name}: {cause}" for cause, name in _causes(survey).items()][:_MOST_CAUSES]
    if remedies := [_spell(problem, *remedy) for remedy in _remedies(survey)]:
        lines.append(f"It runs with any one of these changes: {'; '.join(remedies)}.")
    elif together := [_spell(problem, *remedy) for remedy in _joint_remedy(survey)]:
        lines.append(f"It runs with all of these changes: {', '.join(together)}.")
    elif demands:
        lines.append("No change of options makes it run.")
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
    usual = policy.precision if policy.auto_precision else default_precision(problem, tf32)
    return {
        "algorithm": None,
        "layout": None,
        "precision": usual,
        "accumulate": default_accumulate(policy.precision),
        "tensor_cores": None,
        "workspace_limit": None,
        "deterministic": False,
        "transforms": None,
    }


def _demands(problem: Problem, policy: Policy) -> dict[str, Any]:
    defaults = _defaults(problem, policy)
    return {
        name: getattr(policy, name) for name in defaults if getattr(policy, name) != defaults[name]
    }


def _remedies(survey: Survey) -> Iterator[tuple[str, Any]]:
    """For each option, the nearest value under which it runs."""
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
            if value != getattr(policy, name) and _runs(survey, {name: value}):
                yield name, _as_written(value, defaults[name])
                break


def _joint_remedy(survey: Survey) -> list[tuple[str, Any]]:
    """Options that have to be given up together, and no more of them than that."""
    defaults = _defaults(survey.problem, survey.policy)
    changes = {name: defaults[name] for name in _demands(survey.problem, survey.policy)}
    if len(changes) < 2 or not _runs(survey, changes):
        return []
    for spared in reversed(list(changes)):
        fewer = {name: value for name, value in changes.items() if name != spared}
        if len(fewer) > 1 and _runs(survey, fewer):
            changes = fewer
    return [(name, _as_written(value, value)) for name, value in changes.items()]


def _as_written(value: object, default: object) -> object:
    """For `deterministic`, "auto" might mean True again."""
    return "auto" if value == default and value is not False else value


def _runs(survey: Survey, changes: dict[str, Any]) -> bool:
    """Whether a plan builds under the changed options and, where it may be run, is right."""
    problem, policy = survey.problem, survey.policy
    changed = replace(policy, **changes)
    if "precision" in changes and "accumulate" not in _demands(problem, policy):
        changed = replace(changed, accumulate=default_accumulate(changed.precision))
    allowed = math.inf if policy.workspace_limit is None else policy.workspace_limit
    trial = Survey(problem, changed)
    for choice in trial.likeliest(trial.workspace_limit()):
        if (choice.plan.workspace_bytes or 0) > allowed:
            return True
        with trial.trying(choice):
            # If the test data does not fit, that says nothing against the plan.
            with contextlib.suppress(torch.OutOfMemoryError):
                verify.check(problem, changed, choice)
            return True
    return False


def _spell(problem: Problem, name: str, value: object) -> str:
    direction = user_direction(problem.direction, problem.transposed)
    if name in ("algorithm", "accumulate") and direction != "forward":
        value = {direction: value}
    return f"{name}={'unlimited' if value == float('inf') else value!r}"
