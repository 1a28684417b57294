"""What the installed release offers to programs and scripts, as plain data."""

import argparse
import inspect

import onnx_ops
import specs
import unet_star
from unet_star.cli import build_parser


def offered():
    found = {}
    for package in unet_star, onnx_ops, specs:
        for name in package.__all__:
            found |= _callables(f"{package.__name__}.{name}", getattr(package, name))
    (commands,) = (action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction))
    for command, parser in commands.choices.items():
        found[f"unet-star {command}"] = {
            name: {"required": action.required, "nargs": action.nargs, "choices": list(action.choices or ())}
            for position, action in enumerate(sorted(parser._actions, key=lambda one: bool(one.option_strings)))
            for name in action.option_strings or [f"#{position}"]
        }
    return found


def _callables(name, thing):
    found = {name: _parameters(thing)}
    if name.startswith("unet_star.") and inspect.isclass(thing) and not issubclass(thing, Exception):
        public = (member for member in dir(thing) if not member.startswith("_"))
        found |= {f"{name}.{member}": _parameters(getattr(thing, member)) for member in public}
    return found


def _parameters(thing):
    if not callable(thing) or inspect.isclass(thing) and issubclass(thing, Exception):
        return {}
    return {
        name: {
            "required": one.default is one.empty and one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD),
            "position": None if one.kind is one.KEYWORD_ONLY else position,
        }
        for position, (name, one) in enumerate(inspect.signature(thing).parameters.items())
    }
