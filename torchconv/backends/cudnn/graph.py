"""The engines of cuDNN's graph API, with the epilogue fused into them or run after them.

A plan is named by its engine and knobs, as in `cudnn:eng28_k2=1_k3=0`, and never by its place in a
list of suggestions, which changes with the problem. Engines of a graph that holds the epilogue are
numbered apart, and their names start with `cudnn:fused_`.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, zip_longest
from typing import Any

from torchconv.backends import staging
from torchconv.backends.cudnn import binding, errata
from torchconv.backends.protocol import Candidate, Effort, Plan
from torchconv.errors import Refusal
from torchconv.jit import extension, needs, target
from torchconv.policy import Policy
from torchconv.problem import Layout, Problem

# An engine's index, and values for its knobs by their cudnnBackendKnobType_t.
Config = tuple[int, dict[int, int]]

_NAME = re.compile(r"cudnn:(fused_)?eng(\d{1,9})((?:_k\d{1,4}=-?\d{1,9})*)")
# How many of a graph's first suggestions may be taken without timing.
_UNTIMED = 3
# Mode B mostly reorders mode A's list. Its head matters where that list is empty.
_QUICK_FROM_MODE_B = 4
# Engine 0 gives each element of the result to one thread, and can take 10,000 times as long as the
# best. Other engines without tensor cores take up to 100 times. Past these operation counts, that
# is most of a search's time. Should a version of cuDNN renumber it, only time is lost.
_MANY_FOR_ENGINE_0, _MANY_WITHOUT_TENSOR_CORES = 1e8, 1e10


def candidates(problem: Problem, policy: Policy, effort: Effort) -> Iterator[Candidate]:
    if policy.algorithm:
        yield from _pinned(problem, policy, policy.algorithm)
        return
    layouts = policy.layouts(problem)
    lists = [
        Graph(problem, policy, layout, fused).candidates(effort, favoured=layout == layouts[0])
        for layout in layouts
        for fused in ((True, False) if _can_fuse(problem) else (False,))
    ]
    # Interleaved, so that a search that runs out of time has seen the best of each.
    yield from filter(None, chain.from_iterable(zip_longest(*lists)))


def _can_fuse(problem: Problem) -> bool:
    return problem.has_epilogue and problem.activation.name != "hardswish"


def parse_name(name: str) -> tuple[bool, Config]:
    """Whether a plan of this name is fused, and its engine and knobs."""
    match = _NAME.fullmatch(name)
    if match is None:
        raise Refusal("cuDNN's plans have names such as 'cudnn:eng28_k2=1_k3=0'")
    fused, engine, knobs = match.groups()
    settings = {int(k): int(v) for k, v in re.findall(r"k(\d+)=(-?\d+)", knobs)}
    return bool(fused), (int(engine), settings)


def _pinned(problem: Problem, policy: Policy, name: str) -> Iterator[Candidate]:
    fused, config = parse_name(name)
    if fused and not _can_fuse(problem):
        raise Refusal("it is a fused engine, and there is no epilogue that cuDNN can fuse")
    for layout in policy.layouts(problem):
        build = partial(Graph(problem, policy, layout, fused).build, config)
        yield Candidate(name, layout, Effort.HEURISTIC, build)


class Graph:
    """One problem in one layout, with or without its epilogue."""

    def __init__(self, problem: Problem, policy: Policy, layout: Layout, fused: bool) -> None:
        self.problem, self.policy, self.layout, self.fused = problem, policy, layout, fused
        self.inner = self._inner_problem()
        self.module = extension.load()
        convolution = binding.describe(self.inner, policy, layout)
        self.native = self.module.Graph(convolution, self._epilogue())
        self._notes: dict[int, Any] = {}
        self._setting = errata.Setting(
            self.module.cudnn_version(),
            self.module.cublas_version(),
            target.of(problem.device).capability,
            problem.direction,
            problem.geometry.rank,
            policy.dtype.itemsize,
            fused,
            policy.deterministic,
        )

    def _inner_problem(self) -> Problem:
        return staging.inner_problem(self.problem, self.layout, self.policy.dtype, self.fused)

    def _epilogue(self) -> Any:
        return self.module.Epilogue(
            self.inner.bias is not None,
            self.inner.residual is not None,
            getattr(self.module.Activation, self.inner.activation.name),
            self.inner.activation.slope,
        )

    def candidates(self, effort: Effort, favoured: bool) -> Iterator[Candidate]:
        seen: set[str] = set()
        untimed = _UNTIMED if favoured else 0
        for config, needed in self._configs(effort):
            name = self._name(config)
            if name in seen:
                continue
            seen.add(name)
            loses_precision = stalls = False
            try:
                notes = self._permitted_notes(config)
            except Refusal:
                needed = Effort.EXHAUSTIVE
            else:
                unnoted = errata.is_unnoted_transform(config[0], self._setting)
                loses_precision = notes.fft or notes.winograd or unnoted
                stalls = notes.compiles and self.problem.geometry.is_depthwise
                if self._slow_to_try(config, notes):
                    needed = Effort.EXHAUSTIVE
                elif needed == Effort.QUICK and untimed and not loses_precision and self._safe():
                    needed, untimed = Effort.HEURISTIC, untimed - 1
            build = partial(self.build, config)
            yield Candidate(name, self.layout, needed, build, loses_precision, stalls)

    def build(self, config: Config) -> Plan:
        notes = self._permitted_notes(config)
        with binding.refusing():
            native = self.module.GraphPlan(self.native, config)
        traits = {"tensor_cores": notes.tensor_cores, "deterministic": not notes.nondeterministic}
        plan = binding.plan(self.problem, self.inner, native, **traits)
        # A timed search has `aten` for this. Without it, the next suggestion can be far slower.
        if self.policy.deterministic and self.policy.precision == "tf32" and not self.fused:
            dense = self.problem.geometry.groups == 1
            return replace(plan, may_truncate=dense and config == self._pytorchs)
        return plan

    def _configs(self, effort: Effort) -> Iterator[tuple[Config, Effort]]:
        """The fastest plan can be twentieth in mode A's list, or only among the fallbacks."""
        modes = self.module.Heuristic
        yield from ((config, Effort.QUICK) for config in self._mode_a)
        if effort == Effort.HEURISTIC and self._mode_a:
            return
        # Mode B captures each engine's kernels in a graph, to see what they take.
        beside = needs.thread.is_beside_program
        for place, config in enumerate([] if beside else self._suggest(modes.b)):
            yield config, Effort.QUICK if place < _QUICK_FROM_MODE_B else Effort.EXHAUSTIVE
        yield from ((config, Effort.QUICK) for config in self._suggest(modes.fallback))
        if effort == Effort.EXHAUSTIVE:
            with contextlib.suppress(self.module.LibraryError):
                engines = range(self.native.engine_count())
                yield from (((engine, {}), Effort.EXHAUSTIVE) for engine in engines)

    @cached_property
    def _mode_a(self) -> list[Config]:
        return self._suggest(self.module.Heuristic.a)

    @cached_property
    def _pytorchs(self) -> Config | None:
        """Mode A's first suggestion that PyTorch's flags allow, which is as precise as PyTorch."""
        # PyTorch never asks for uneven padding.
        for config in () if self.problem.geometry.uneven else self._mode_a:
            with contextlib.suppress(Refusal):
                if not (self._notes_of(config).nondeterministic and self.policy.deterministic):
                    return config
        return None

    def pytorchs_on_tensor_cores(self) -> Candidate | None:
        """The engine that PyTorch would take, if it is one for tensor cores."""
        config = self._pytorchs
        if config is None or not self._notes_of(config).tensor_cores:
            return None
        return Candidate(self._name(config), self.layout, Effort.QUICK, partial(self.build, config))

    def _suggest(self, mode: Any) -> list[Config]:
        try:
            return self.native.suggest(mode)
        except self.module.LibraryError:
            return []

    def _name(self, config: Config) -> str:
        engine, knobs = config
        settings = "".join(f"_k{knob}={value}" for knob, value in sorted(knobs.items()))
        return f"cudnn:{'fused_' if self.fused else ''}eng{engine}{settings}"

    def _slow_to_try(self, config: Config, notes: Any) -> bool:
        if self.fused and notes.compiles:
            # These take 1 to 3 s to compile, and gain little over a second pass.
            return True
        if not self.fused and config == self._pytorchs:
            return False
        geometry, policy = self.problem.geometry, self.policy
        if config[0] == 0:
            return geometry.flops > _MANY_FOR_ENGINE_0
        depthwise = geometry.is_depthwise
        if notes.compiles and (depthwise or geometry.weight[:2] == (1, 1)):
            return True  # The depthwise backend beats these, and compiles sooner.
        outclassed = policy.may_use_tensor_cores and policy.precision != "float64" and not depthwise
        return outclassed and not notes.tensor_cores and geometry.flops > _MANY_WITHOUT_TENSOR_CORES

    def _safe(self) -> bool:
        """Whether it can be taken untimed. Fusing is free only on dense shapes in NHWC."""
        dense = self.problem.geometry.groups == 1 and self._has_whole_vectors()
        return not self.fused or (dense and self.layout == "nhwc")

    def _has_whole_vectors(self) -> bool:
        geometry = self.inner.geometry
        return geometry.weight[0] // geometry.groups % 8 == geometry.weight[1] % 8 == 0

    def _notes_of(self, config: Config) -> Any:
        engine = config[0]
        if ban := errata.ban(engine, self._setting):
            raise Refusal(ban)
        if engine not in self._notes:
            with binding.refusing():
                self._notes[engine] = self.native.notes(engine)
        return self._notes[engine]

    def _permitted_notes(self, config: Config) -> Any:
        """What cuDNN says about an engine. Raises Refusal if the policy rules the engine out."""
        notes, policy = self._notes_of(config), self.policy
        if notes.down_converts:
            raise Refusal("it converts its operands to a lower precision")
        reduced = notes.reduced_precision_reduction and policy.accumulate != "float16"
        if reduced and config != self._pytorchs:
            raise Refusal(f"it may add partial sums in less than {policy.accumulate}")
        # cuDNN 9.19 accepts both of these, and then leaves the result unwritten.
        if notes.compiles and notes.tensor_cores and self.layout == "nchw":
            raise Refusal("engines that are compiled at run time for tensor cores need NHWC")
        if notes.compiles and self.fused and policy.accumulate == "float16":
            raise Refusal("fused engines that are compiled at run time accumulate in float32")
        if self.inner.residual and not self._has_whole_vectors():
            # Some engines are then wrong when spare memory holds NaN, which tuning's check misses.
            raise Refusal("cuDNN fuses a residual reliably only on multiples of 8 channels")
        if notes.nondeterministic and policy.deterministic:
            raise Refusal("it is not deterministic")
        if notes.tensor_cores and not policy.may_use_tensor_cores:
            raise Refusal("it uses tensor cores")
        if policy.tensor_cores and not notes.tensor_cores:
            raise Refusal("it does not use tensor cores")
        return notes
