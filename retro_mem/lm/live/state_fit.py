"""Fits the state to a model, layer by layer, so that window and slots together give what full attention would."""

import torch
from torch import Tensor

from retro_mem.lm.bridge import Bridge
from retro_mem.lm.calibration import sample_ids
from retro_mem.lm.engine import Engine, row
from retro_mem.lm.fits import fitted
from retro_mem.lm.live.state import DECAY_TOKENS, SLOTS, State
from retro_mem.lm.rotary import Rotary
from retro_mem.progress import progress_bar

SINK_TOKENS = 4
_VERSION = 1
_TEXT_TOKENS, _LARGEST_WINDOW = 4096, 2048
_MOMENTS, _QUERIES = 16, 32  # states that are sampled from the text, and the queries that read each
_STEPS = 40
_SHORT_REACH = 1024  # under this, too little would be left for the window
_HIDDEN = -1e4  # an offset that hides the slots from a layer that never looks so far back


def usable_places(bridge: Bridge) -> int:
    """For tokens and passages. Where every layer slides, they and the slots must all be in reach."""
    return (
        min(bridge.positions, bridge.reach - SLOTS)
        if bridge.reach and bridge.reach >= _SHORT_REACH
        else bridge.positions
    )


def state_fit(engine: Engine, progress: bool, force: bool = False) -> dict[str, Tensor]:
    """For windows of about the engine's size. Each tensor starts with a layer and a key head."""
    tokens = min(_TEXT_TOKENS, engine.bridge.positions)
    window = min(
        1 << (engine.bridge.window.bit_length() - 1), _LARGEST_WINDOW, tokens // 2, usable_places(engine.bridge) // 2
    )
    return fitted(engine, f"state-{window}-{_VERSION}", lambda: _fit(engine, tokens, window, progress), force)


def _fit(engine: Engine, tokens: int, window: int, progress: bool) -> dict[str, Tensor]:
    """The model reads the text with full attention. Each layer is fitted as it is reached, so RAM holds only one."""
    bridge, ids, layers = engine.bridge, row(sample_ids(engine, tokens)), []
    rotary = bridge.rotary
    assert rotary is not None, "keys that cannot be moved get no state"

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None, reach: int | None) -> Tensor:
        output = bridge.new_window().attend(0, q, k, v, scale, reach)
        scaled = q.float() * (scale or q.shape[-1] ** -0.5)
        layers.append(_fit_layer(rotary, layer, scaled, k.float(), v.float(), output.float(), window))
        if reach is not None and reach <= bridge.window and reach < usable_places(bridge):
            layers[-1]["offsets"] = torch.full_like(layers[-1]["offsets"], _HIDDEN)
        advance(tokens * (layer + 1) // bridge.layers - tokens * layer // bridge.layers)
        return output

    with progress_bar("Fitting the state", tokens, progress) as advance:
        bridge.run(ids.to(bridge.device), torch.arange(tokens, device=bridge.device)[None], attend, None, last=0)
    return {name: torch.stack([fit[name] for fit in layers]) for name in layers[0]}


def _fit_layer(
    rotary: Rotary, layer: int, q: Tensor, k: Tensor, v: Tensor, full: Tensor, window: int
) -> dict[str, Tensor]:
    """From one row of rotated queries, keys and values, and what full attention made of them."""
    (_, groups, tokens, dim), span = k.shape, window * 7 // 8  # the window is that long on average
    blur = rotary.blurred(layer, torch.eye(dim, device=k.device).expand(1, groups, -1, -1), DECAY_TOKENS)[0]

    # At each moment the window starts at some position, and all before it but the sinks is in the state.
    starts = torch.linspace(SINK_TOKENS + SLOTS, tokens - window, _MOMENTS).long().tolist()
    asked, near, near_mass, wanted = [], [], [], []
    for start in starts:
        places = torch.linspace(2 * span - window, window - 1, _QUERIES, device=k.device).long() + start
        queries = q[0, :, places].unflatten(0, (groups, -1))  # [G, H / G, Q, D]
        seen = torch.cat([torch.arange(SINK_TOKENS), torch.arange(start, start + window)]).to(k.device)
        logits = (queries @ k[0, :, None, seen].mT).masked_fill_(seen > places[:, None], -torch.inf)
        # The slots stand at the window's start. Any gain that position 0 puts on their keys can go on the queries.
        asked.append(rotary.put_all_at(layer, rotary.shift(layer, queries, -start), 0))
        near.append(logits.softmax(-1) @ v[0, :, None, seen])
        near_mass.append(logits.logsumexp(-1, keepdim=True))
        wanted.append(full[0, :, places].unflatten(0, (groups, -1)))

    # Keys are alike if the queries give them like logits.
    sample = torch.stack(asked, dim=1).flatten(1, -2)
    strengths, axes = torch.linalg.eigh((sample.mT @ sample).cpu() / sample.shape[1])
    metric = blur @ (axes * strengths.clamp(min=0).sqrt()[:, None]).to(k.device)

    pairs = torch.cat([rotary.undo(layer, k, 0), v], dim=-1)[0]
    state, states = State.empty(pairs), []
    for start, stop in zip([SINK_TOKENS, *starts], starts, strict=False):
        states.append(state := state.folded(pairs[:, start:stop], metric))
    parts = [s.means for s in states], [s.counts for s in states], asked, near, near_mass, wanted
    with torch.inference_mode(False), torch.enable_grad():
        means, counts, *rest = (torch.stack(part).clone() for part in parts)
        return {"metric": metric, **_descend(blur.clone(), State(means, counts), *rest)}


def _descend(
    blur: Tensor,
    states: State,
    asked: Tensor,
    near: Tensor,
    near_mass: Tensor,
    wanted: Tensor,
) -> dict[str, Tensor]:
    """Every tensor but `blur` starts with a moment."""
    heads = asked.shape[1:3]
    fit = {"key_map": blur, "count_weights": blur.new_ones(heads), "offsets": blur.new_zeros(heads)}
    rates = 0.003, 0.03, 0.15
    optimizer = torch.optim.Adam(
        [{"params": [part.requires_grad_()], "lr": rate} for part, rate in zip(fit.values(), rates, strict=True)],
        betas=(0.8, 0.95),
    )
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, _STEPS)
    for _ in range(_STEPS):
        keys, values, biases = states.slots(fit)
        logits = (asked.flatten(2, 3) @ keys.mT).unflatten(2, (heads[1], -1)) + biases.unflatten(1, heads)[..., None, :]
        weights = torch.cat([near_mass, logits], dim=-1).softmax(-1)
        output = weights[..., :1] * near + (weights[..., 1:].flatten(2, 3) @ values).view_as(near)
        optimizer.zero_grad()
        (output - wanted).square().mean((0, 3, 4)).add(1e-12).log().sum().backward()
        optimizer.step()
        schedule.step()
    return {name: part.detach() for name, part in fit.items()}
