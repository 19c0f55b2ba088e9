"""Commands about a model alone."""

from dataclasses import asdict

import click

from retro_mem.cli.options import json_option, model_options
from retro_mem.cli.output import echo, echo_json


@click.command()
@click.option("--force", is_flag=True, help="Calibrate even if the model's profile is known.")
@json_option
@model_options
def calibrate(
    force: bool, as_json: bool, model: str | None, device: str | None, dtype: str | None, window: int | None
) -> None:
    """Find a model's retrieval heads, and cache them.

    `add` does this by itself for a new store. A store keeps the heads that it was made with.

    \b
    retro-mem calibrate -m HuggingFaceTB/SmolLM2-135M-Instruct
    """
    from retro_mem.lm.calibration import profile_for
    from retro_mem.lm.engine import Engine
    from retro_mem.lm.loading import DEFAULT_MODEL, load

    engine = Engine(load(model or DEFAULT_MODEL, None, None, device, dtype), window)
    profile = profile_for(engine, progress=True, force=force)
    if as_json:
        echo_json({"model": engine.record.name, **asdict(profile)})
        return
    echo(f"Retrieval heads of {engine.record.name}, best first:")
    for head in profile.heads:
        echo(f"  layer {head.layer}, query head {head.query}, key head {head.key}, weight {head.weight}")
