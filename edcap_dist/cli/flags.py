"""Makes flags from the definitions in `options`, and options from what was typed."""

import argparse
from collections.abc import Callable, Container
from contextlib import suppress
from typing import Any

from msgspec import inspect, structs

from edcap_dist.core.options import Checked, Options, checked


def add_flags(
    parser: argparse.ArgumentParser, kind: type[Options], title: str, without: Container[str] = ()
) -> None:
    group = parser.add_argument_group(title)
    for field in inspect.type_info(kind).fields:  # type: ignore[attr-defined]
        if field.name in without:
            continue
        types = _types(field.type.type)
        settings: dict[str, Any] = {
            "help": field.type.extra_json_schema["description"],
            "default": argparse.SUPPRESS,
        }
        if isinstance(field.default, bool):
            settings["action"] = argparse.BooleanOptionalAction if field.default else "store_true"
        elif isinstance(types[0], inspect.LiteralType):
            settings["choices"] = types[0].values
        else:
            settings["type"] = _parser(types)
            settings["metavar"] = "A,B,..." if isinstance(types[0], inspect.ListType) else None
        if field.default and field.default is not True:
            settings["help"] += f" (default: {field.default})"
        group.add_argument(f"--{field.name.replace('_', '-')}", **settings)


def options_from(arguments: argparse.Namespace, kind: type[Checked], base: Checked | None = None) -> Checked:
    """The flags that were given, over `base` or the defaults."""
    given = {name: value for name, value in vars(arguments).items() if name in kind.__struct_fields__}
    return checked(kind, ({} if base is None else structs.asdict(base)) | given, "The flags")


def _types(kind: inspect.Type) -> list[inspect.Type]:
    if isinstance(kind, inspect.Metadata):
        return _types(kind.type)
    members = kind.types if isinstance(kind, inspect.UnionType) else [kind]
    return [member for member in members if not isinstance(member, inspect.NoneType)]


def _parser(types: list[inspect.Type]) -> Callable[[str], Any]:
    """Reads numbers as numbers and lists at commas. What is wrong is left for `checked` to name."""
    items = next(
        (_parser(_types(kind.item_type)) for kind in types if isinstance(kind, inspect.ListType)), None
    )

    def parse(text: str) -> Any:
        if items is not None and ("," in text or len(types) == 1):
            return [items(item.strip()) for item in text.split(",")]
        if all(isinstance(kind, inspect.StrType) for kind in types):
            return text
        for number in (int, float):
            with suppress(ValueError):
                return number(text)
        return {"true": True, "false": False}.get(text.lower(), text)

    return parse
