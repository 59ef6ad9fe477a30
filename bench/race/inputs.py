"""A layer's seeded inputs, on the default device."""

import torch

from .cases import ADAPTERS, Case
from .reference import Inputs, route, work
from .weights import Layer


def rotation(tokens: int) -> int:
    """How many inputs take turns, so that successive calls do not find their weights in the L2 cache."""
    return 16 if tokens <= 128 else 4 if tokens <= 2048 else 2


def random_inputs(case: Case, tokens: int) -> list[Inputs]:
    """(hidden states, router logits). Some experts are more popular than others, as in a trained model."""
    torch.manual_seed(tokens)
    popularity = 0.3 * torch.randn(case.experts)
    popularity[0] += case.skew
    return [
        (torch.randn(tokens, case.hidden).bfloat16(), torch.randn(tokens, case.experts) + popularity)
        for _ in range(rotation(tokens))
    ]


def block_inputs(layer: Layer, tokens: int) -> list[Inputs]:
    """(hidden states,), only of tokens that keep their experts when the logits are rounded to bf16."""
    torch.manual_seed(tokens)
    needed, hidden = rotation(tokens) * tokens, layer.case.hidden
    x = torch.randn(3 * needed + 64, hidden, dtype=torch.bfloat16).add_(0.3 * torch.randn(hidden))
    logits = x.float() @ layer.router.float().T
    trials = (logits + 0.012 * torch.randn_like(logits).sign() for _ in range(32))
    choices = torch.stack([route(layer, trial)[1].sort().values for trial in trials])
    clear = x[(choices == choices[0]).all(2).all(0)]
    return [(batch.clone(),) for batch in clear[:needed].view(rotation(tokens), tokens, hidden)]


def dispatched_inputs(case: Case, rows: int) -> list[Inputs]:
    """(fp8 rows, scales, counts, mean count on the host) as low-latency DeepEP leaves them: the
    scales are column-major, and the rows beyond a count hold stale values."""
    torch.manual_seed(rows)
    e, inputs = case.experts, []
    for _ in range(4):
        x = (96 * torch.randn(e, case.capacity, case.hidden)).clamp(-448, 448).to(torch.float8_e4m3fn)
        scale = ((0.5 + torch.rand(e, case.hidden // 128, case.capacity)) / 96).mT
        counts = (0.4 * torch.randn(e)).exp().multinomial(e * rows, replacement=True).bincount(minlength=e)
        inputs.append((x, scale, counts.clamp(max=case.capacity).int(), torch.tensor(rows, device="cpu")))
    return inputs


def lora_ids(tokens: int) -> torch.Tensor:
    """Every adapter and -1 equally often, well mixed. A token's id depends on its position alone."""
    return ((torch.arange(tokens) * 0.618034).frac() * (ADAPTERS + 1) + 1).int() % (ADAPTERS + 1) - 1


def calls(layer: Layer, tokens: int) -> list[Inputs]:
    """The arguments of an entrant's successive calls. The last call is the one that is checked."""
    case = layer.case
    if case.capacity:
        return dispatched_inputs(case, tokens)
    if layer.router is not None:
        return block_inputs(layer, tokens)
    inputs = random_inputs(case, tokens)
    if case.ranks > 1:  # a small batch may bring this rank nothing to check
        inputs.sort(key=lambda call: bool((work(layer, call).ids >= 0).any()))
    return [(*call, lora_ids(tokens)) for call in inputs] if layer.lora else inputs
