"""A recipe's settings as flags."""

import argparse
import json
from collections.abc import Collection, Sequence
from dataclasses import MISSING
from typing import Any

from opdkern.train.recipe import SETTINGS, SHIPPED, check_name, parse_yaml
from opdkern.train.schema import alternatives, default_of, describe


def parse_settings(
    parser: argparse.ArgumentParser, argv: Sequence[str], keys: Collection[str], recipes: str | None = None
) -> tuple[argparse.Namespace, dict[str, Any]]:
    """The parser's own arguments with `recipe`, and the settings that were given, out of `keys`.

    `recipes` is argparse's `nargs`, for a command that does not take exactly one.
    """
    parser.add_argument("recipe", metavar="RECIPE", nargs=recipes, help=f"a YAML file, or one of: {', '.join(SHIPPED)}")
    own_flags = {flag for action in parser._actions for flag in action.option_strings}
    for key in keys:
        spec = SETTINGS[key]
        default = "required" if default_of(spec) is MISSING else f"default {json.dumps(default_of(spec))}"
        text = f"{spec.metadata['help']} ({describe(spec.type)}; {default})".replace("%", "%%")
        bare: dict[str, Any] = {"nargs": "?", "const": "true"} if spec.type is bool else {}
        parser.add_argument(f"--{key}", metavar="VALUE", default=argparse.SUPPRESS, help=text, **bare)

    # Checked here because argparse would neither suggest a name nor take --batch-size for --batch_size.
    words = []
    for word in argv:
        flag, equals, value = word.partition("=")
        if flag.startswith("--") and flag not in own_flags:
            if (name := flag[2:].replace("-", "_")) not in keys:
                if f"{flag}s" in own_flags:
                    raise ValueError(f"unknown flag {flag}; did you mean {flag}s?")
                check_name(name)
                raise ValueError(f"{name} has no effect on this command")
            word = f"--{name}{equals}{value}"
        words.append(word)

    arguments = parser.parse_args(words)
    overrides = {key: vars(arguments).pop(key) for key in keys if key in arguments}
    for key, text in overrides.items():
        if str not in alternatives(SETTINGS[key].type) or text == "null":  # a folder may be called 2027
            overrides[key] = parse_yaml(text, f"--{key} {text}")
    return arguments, overrides
