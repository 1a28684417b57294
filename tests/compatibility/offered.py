"""The functions, settings and commands that the installed release documents, as plain data."""

import argparse
import inspect

import unet_star
from unet_star.cli import build_parser


def offered():
    found = {f"unet_star.{name}": _parameters(getattr(unet_star, name)) for name in unet_star.__all__}
    (commands,) = (action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction))
    for command, parser in commands.choices.items():
        found[f"unet-star {command}"] = {
            name: {"required": action.required, "nargs": action.nargs, "choices": list(action.choices or ())}
            for position, action in enumerate(sorted(parser._actions, key=lambda one: bool(one.option_strings)))
            for name in action.option_strings or [f"#{position}"]
        }
    return found


def _parameters(thing):
    is_made_by_users = not inspect.isclass(thing) or thing.__name__ in (
        "Options",
        "Preprocessing",
        "Deployment",
        "Sampling",
    )
    if not (callable(thing) and is_made_by_users):
        return {}
    return {
        name: {
            "required": one.default is one.empty and one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD),
            "position": None if one.kind is one.KEYWORD_ONLY else position,
        }
        for position, (name, one) in enumerate(inspect.signature(thing).parameters.items())
    }
