"""Which modules an entry of a quantisation configuration speaks of."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from .config import Config
from .family import Family


@dataclass(frozen=True)
class Module:
    """A projection, under each name that it may have had when it was quantised, the most exact first."""

    names: Sequence[str]
    routed: bool

    def published_names(self) -> Sequence[str]:
        """Without Transformers' `*_proj` names, if the family has its own, such as Mixtral's `w2`."""
        own = [name for name in self.names if not name.endswith("_proj")]
        has_own = self.routed and any(not name.endswith(".experts") for name in own)
        return own if has_own else self.names


Target = Callable[[Module], bool]
Matcher = Callable[[str], bool]  # of one name


def modules(family: Family, layer: int, *, routed: bool) -> list[Module]:
    """A layer's up and down. As in vLLM, the first expert stands for all."""
    if routed:
        own = [tuple(f"experts.0.{name}" for name in names) for names in family.aparts]
        own += [*family.stacks, ("experts", "experts")]
        # Under Transformers' block, a stack's bare name would be that of a dense layer's projection.
        pairs = [
            [block + name for name in names[-2:]]
            for names in own
            for block in (family.blocks if names[0].startswith("experts") else family.blocks[:1])
        ]
    else:
        pairs = [
            [own + name for name in names[-2:]] for names in family.shared_names for own in family.shared
        ]
        pairs += [[own.rstrip(".")] * 2 for own in family.shared]
    prefixes = family.layer_prefixes(layer)
    return [Module([prefix + pair[i] for pair in pairs for prefix in prefixes], routed) for i in (0, 1)]


def anything(module: Module) -> bool:
    return True


def routed(module: Module) -> bool:
    return module.routed


def wildcards(patterns: Sequence[str]) -> Target:
    """ModelOpt's and Transformers' lists: whole parts of a name, in which `*` is any text."""
    return _target(_wildcards, patterns)


def name_or_regex(config: Config, patterns: Sequence[str]) -> Target:
    """compressed-tensors' lists: a whole name, or after `re:` an expression that matches its start."""
    return _target(partial(_name_or_regex, config), patterns)


def _target(matcher: Callable[[Sequence[str]], Matcher], patterns: Sequence[str]) -> Target:
    """Only a pattern that names the block reaches renamed experts: a bare `_proj` means attention."""
    by_any, by_block = matcher(patterns), matcher([p for p in patterns if "expert" in p or "mlp" in p])
    return lambda module: any(map(by_any, module.published_names())) or any(map(by_block, module.names))


def _wildcards(patterns: Sequence[str]) -> Matcher:
    plain = {pattern.strip(".") for pattern in patterns if "*" not in pattern}
    starred = [".*".join(map(re.escape, re.split(r"\*+", pattern))) for pattern in patterns if "*" in pattern]
    regex = re.compile(rf"(^|\.)({'|'.join(starred)})(\.|$)") if starred else None

    def matches(name: str) -> bool:
        parts = name.split(".")
        runs = (".".join(parts[i:j]) for j in range(len(parts) + 1) for i in range(j))
        return not plain.isdisjoint(runs) or bool(regex and regex.search(name))

    return matches


def _name_or_regex(config: Config, patterns: Sequence[str]) -> Matcher:
    try:
        regexes = [re.compile(pattern[3:]) for pattern in patterns if pattern.startswith("re:")]
    except (re.error, OverflowError, RecursionError) as error:
        raise config.error(
            f"{getattr(error, 'pattern', '')!r:.80} is no regular expression: {error}"
        ) from None
    plain = set(patterns)
    return lambda name: name in plain or any(regex.match(name) for regex in regexes)
