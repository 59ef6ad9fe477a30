"""Finds the fastest setting for each range of token counts, changing one thing at a time."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field

from tqdm import tqdm

from ..common.checks import check_choice, check_count, check_type
from ..common.errors import Declined
from ..common.memory import ceil_power_of_2, has_values
from ..cutlass import chips, launch, source
from ..cutlass.gpu import Gpu
from ..cutlass.rules import Kernels
from ..cutlass.sm90 import RULES, variants
from ..jit import build
from ..layer import FusedMoE
from ..runtime import dispatch, runner, tuned
from ..runtime.tuned import Setting
from ..spec.problems import LayerProblem
from ..spec.switches import switch
from ..spec.workspace import MAX_CHUNK_TOKENS
from .child import Child

TOKENS = tuple(1 << power for power in range(14))
_LEAST_GAIN = 1.01  # less is noise
_FINAL_SAMPLES = 5


@dataclass
class Ranking:
    """What was measured for more than `tokens / 2` tokens and at most `tokens`."""

    tokens: int
    default: Setting
    seconds: dict[Setting, float] = field(default_factory=dict)
    skipped: dict[Setting, str] = field(default_factory=dict)  # the reason of each
    chosen: Setting | None = None  # None where the default stays

    @property
    def gain(self) -> float:
        """The default's time over the chosen setting's; NaN if the default failed."""
        default, kept = (self.seconds.get(s, math.nan) for s in (self.default, self.chosen or self.default))
        return default / kept

    def __str__(self) -> str:
        first = self.tokens // 2 + 1
        lines = [f"{f'{first} to ' * (first < self.tokens)}{self.tokens} token{'s' * (self.tokens > 1)}"]
        for setting in sorted(self.seconds, key=self.seconds.__getitem__):
            marks = " [default]" * (setting == self.default) + " [kept]" * (setting == self.chosen)
            lines.append(f"{1e6 * self.seconds[setting]:12.1f} us  {setting}{marks}")
        lines += [f"{'skipped':>15}  {setting}: {why}" for setting, why in self.skipped.items()]
        return "\n".join(lines)


class Search:
    """Of one problem, whose default back end is `backend`."""

    def __init__(self, problem: LayerProblem, backend: str, others: Collection[str], child: Child) -> None:
        self.problem, self._backend, self._child = problem, backend, child
        self._others = [] if problem.batch_invariant else [name for name in others if name != backend]
        self._has_variants = backend == "cutlass" and chips.in_use(problem.device) == RULES.chip
        self.most_tokens = problem.chunk
        self.unbuilt: dict[Kernels, str] = {}
        self._failed: set[Setting] = set()  # they are not tried again at other token counts

    def libraries(self) -> list[Kernels]:
        return variants.libraries(self.problem) if self._has_variants else []

    def _default(self, tokens: int) -> Setting:
        if not self._has_variants:
            return Setting(self._backend)
        return Setting("cutlass", RULES.schedule(self.problem, self.libraries()[0], tokens, self._gpu()))

    def _gpu(self) -> Gpu:
        return launch.gpu_of(self.problem.device)

    def candidates(self, default: Setting, tokens: int, best: Callable[[], Setting]) -> Iterator[Setting]:
        """Each change is made to the best schedule so far."""
        yield default
        if default.schedule is not None:
            for change in variants.neighbours(self.problem, default.schedule, tokens, self._gpu()):
                yield Setting("cutlass", dataclasses.replace(best().schedule or default.schedule, **change))
        yield from map(Setting, self._others)

    def _try(self, ranking: Ranking, settings: Sequence[Setting], samples: int) -> None:
        """A failure is laid to the last of `settings`."""
        last = settings[-1]
        try:
            if last.schedule and (
                reason := self.unbuilt.get(variants.library_with(self.problem, last.schedule))
            ):
                raise Declined(f"it did not build: {reason}")
            times = self._child.seconds(self.problem, settings, ranking.tokens, samples)
            ranking.seconds.update(zip(settings, times, strict=True))
        except Declined as failure:
            ranking.seconds.pop(last, None)
            ranking.skipped[last] = str(failure)
            self._failed.add(last)

    def rank(self, tokens: int) -> Ranking:
        ranking = Ranking(tokens, default := self._default(tokens))
        seconds = ranking.seconds

        def best() -> Setting:
            return min(seconds, key=seconds.__getitem__, default=default)

        for setting in self.candidates(default, tokens, best):
            if setting not in seconds and (setting not in self._failed or setting == default):
                self._try(ranking, [setting], samples=1)
        winner = best()
        if winner != default and default in seconds:  # the least of many samples is partly luck
            self._try(ranking, [default, winner], _FINAL_SAMPLES)
            if _LEAST_GAIN * seconds.get(winner, math.inf) < seconds[default]:
                ranking.chosen = winner
        return ranking


def _build(job: tuple[Search, Kernels]) -> None:
    build.library_for(source.layer_source(RULES, job[0].problem, job[1]))


def _as_posed(problem: LayerProblem) -> LayerProblem:
    """Results hold for any routing, so the seeded one needs no table and no scales."""
    routing = problem.routing and dataclasses.replace(
        problem.routing, has_table=False, has_expert_scale=False
    )
    return dataclasses.replace(problem, routing=routing)


def tune_problems(
    problems: Sequence[tuple[LayerProblem, str]],
    *,
    tokens: Sequence[int] = TOKENS,
    backends: Collection[str] = dispatch.BACKENDS,
    timeout: float = 120,
    verbose: bool = True,
) -> list[list[Ranking]]:
    """Each problem comes with its default back end. Every ranking is saved as soon as it is known."""
    for count in tokens:
        check_count("tokens", count, MAX_CHUNK_TOKENS)
    for name in backends:
        check_choice("backends", name, dispatch.BACKENDS)
    if not 0 < timeout < 1e6:
        raise ValueError(f"timeout: expected a positive number of seconds, got {timeout}")
    verbose = switch("verbose", verbose)
    counts, results = sorted(set(map(ceil_power_of_2, tokens))), []
    say = tqdm.write if verbose else lambda _: None
    with contextlib.closing(Child(timeout)) as child:
        child.start()  # it imports PyTorch while nvcc runs
        searches = [Search(_as_posed(problem), backend, backends, child) for problem, backend in problems]
        jobs = [(search, kernels) for search in searches for kernels in search.libraries()]
        with tqdm(
            total=len(jobs) + len(searches) * len(counts), leave=False, disable=not verbose or None
        ) as bar:
            bar.set_description("compiling")
            for (search, kernels), failure in build.in_parallel(_build, jobs):
                if failure is not None:
                    search.unbuilt[kernels] = str(failure)
                bar.update()
            bar.set_description("timing")
            for search in searches:
                say(about := str(search.problem))
                rankings: list[Ranking] = []
                results.append(rankings)
                for count in counts:
                    if count <= search.most_tokens:  # larger batches run in chunks
                        rankings.append(ranking := search.rank(count))
                        if ranking.default in ranking.seconds:  # else there is nothing to compare with
                            tuned.save(search.problem, about, count, ranking.chosen)
                        say(str(ranking))
                    bar.update()
    return results


def tune(
    layer: FusedMoE, *, tokens: Sequence[int] = TOKENS, timeout: float = 120, verbose: bool = True
) -> list[Ranking]:
    """Times the candidates for `layer`, prints their ranking if `verbose`, and keeps the fastest.

    The results serve `layer` at once, and any layer of its shape on this kind of GPU in later processes.
    Token counts are rounded up to powers of two. A candidate that takes `timeout` seconds counts as hung.
    """
    check_type("layer", layer, FusedMoE)
    parts = layer._current()
    if not has_values(parts.w13.data):
        raise ValueError("layer: expected weights on a device, got them on the meta device")
    dtype, top_k, experts = layer._usual_call(parts)
    if experts != parts.w2.shape[0]:
        raise ValueError(
            "layer: expected one that holds all its experts; calls with an expert_map are not tuned"
        )
    usual = layer._runner(dtype, top_k, experts)
    backends = dispatch.BACKENDS if layer._requested == "auto" else [usual.choice.backend]
    try:
        problems = [(usual.problem, usual.choice.backend)]
        return tune_problems(problems, tokens=tokens, backends=backends, timeout=timeout, verbose=verbose)[0]
    finally:
        runner._runners.clear()
        layer._forget_runners()
