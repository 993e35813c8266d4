"""Builds components: the built-in ones with checked arguments, and users' own as they are."""

import functools
import inspect
import pkgutil
import traceback
import typing
from collections.abc import Callable, Mapping
from dataclasses import replace
from importlib.metadata import entry_points
from typing import Any, ClassVar, Self

from pydantic import ConfigDict, TypeAdapter, ValidationError
from pydantic_core import core_schema

from dataservice import hashing
from dataservice.config import live
from dataservice.config.builtin import BUILTIN, Kind
from dataservice.config.context import Bound, Context
from dataservice.config.specs import Component, explain, parse, unknown
from dataservice.seeding import seed_globals
from dataservice_client.errors import AccessDenied, ConfigError, DataServiceError

ENTRY_POINTS = "dataservice.components"


class Part:
    """Base of each kind of component. A parameter annotated with one takes a nested spec."""

    kind: ClassVar[Kind]

    @classmethod
    def adopt(cls, made: Any, bound: Bound) -> Self:
        """Wrap an object of the user's, made from `bound`, so that it acts as this kind."""
        raise ConfigError(f"{bound.component.type} is not a {cls.kind}")

    @classmethod
    def build(cls, bound: Bound, offered: Mapping[str, Any] | None = None) -> Self:
        made = create(cls.kind, bound, offered)
        return made if isinstance(made, cls) else cls.adopt(made, bound)

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> core_schema.CoreSchema:
        def nested(value: Any, info: core_schema.ValidationInfo) -> Any:
            if isinstance(value, cls):
                return value
            context, offered = typing.cast(tuple[Context, Mapping[str, Any]], info.context)
            if cls.kind == "dataset" and isinstance(value, str) and value in context.datasets:
                named = context.datasets[value]
                # Without its own name in reach, a dataset that contains itself is an error, not a recursion.
                others = {name: bound for name, bound in context.datasets.items() if name != value}
                return cls.build(Bound(named.component, replace(named.context, datasets=others, code=context.code)))
            return cls.build(Bound(parse(Component, value), context), offered)

        return core_schema.with_info_plain_validator_function(nested)


@functools.cache
def plugins() -> dict[str, Component]:
    """The components that installed packages register."""
    return {point.name: Component(type=point.value) for point in entry_points(group=ENTRY_POINTS)}


def builtin_name(kind: Kind, name: str) -> str | None:
    """Return the built-in type that `name` means: itself, or the class's path as LazyCall writes it."""
    short = name.replace(":", ".").rpartition(".")[2] if name.startswith("dataservice.") else name
    return short if short in BUILTIN[kind] else None


def is_import_path(name: str) -> bool:
    return ("." in name or ":" in name) and not name.startswith(live.PREFIX)


def create(kind: Kind, bound: Bound, offered: Mapping[str, Any] | None = None) -> Any:
    """Make the object that a component names. `offered` fills the parameters that it has and its spec leaves out."""
    name, args, context = bound.component.type, bound.component.args, bound.context
    if registered := context.components.get(name) or (None if builtin_name(kind, name) else plugins().get(name)):
        if not isinstance(args, dict):
            raise ConfigError(f"{name}: args must be a mapping")
        given = _instantiated(args, context) if context.trusted else args
        preset = _instantiated(registered.args, replace(context, trusted=True))
        return _create_users(kind, registered.type, {**preset, **given}, context, offered or {})
    if short := builtin_name(kind, name):
        return _create_builtin(pkgutil.resolve_name(BUILTIN[kind][short]), args, context, offered or {})
    if not is_import_path(name) and not name.startswith(live.PREFIX):
        raise ConfigError(unknown(f"{kind} type", name, [*BUILTIN[kind], *context.components, *plugins()]))
    if not context.trusted:
        raise AccessDenied(
            f"a request may not name the code {name!r} as a {kind} type; register it under `components` in the config"
        )
    return _create_users(kind, name, _instantiated(args, context), context, offered or {})


@functools.cache
def parameters(cls: type) -> dict[str, tuple[inspect.Parameter, TypeAdapter[Any]]]:
    """The parameters that a spec may give to a built-in type, each with its checker."""
    hints = typing.get_type_hints(cls.__init__, include_extras=True)  # type: ignore[misc]
    config = ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False)
    return {
        name: (parameter, TypeAdapter(tuple[hints[name]], config=config))  # type: ignore[valid-type]
        for name, parameter in inspect.signature(cls).parameters.items()
        if name != "context"
    }


def _create_builtin(cls: type, args: dict[str, Any] | list[Any], context: Context, offered: Mapping[str, Any]) -> Any:
    known, title = parameters(cls), cls.__name__
    if isinstance(args, list):
        args = {next(iter(known), "args"): args}
    checked = {name: value for name, value in offered.items() if name in known}
    for name, value in args.items():
        if name not in known:
            raise ConfigError(f"{title}: {unknown('argument', name, known)}")
        try:
            (checked[name],) = known[name][1].validate_python((value,), context=(context, offered))
        except ValidationError as error:
            causes = [{**cause, "loc": cause["loc"][1:]} for cause in error.errors()]
            raise ConfigError(explain(causes, title, name)) from None
    for name, (parameter, _) in known.items():
        if parameter.default is parameter.empty and name not in checked:
            raise ConfigError(f"{title}: the argument {name!r} is required")
    if "context" in inspect.signature(cls).parameters:
        checked["context"] = context
    try:
        return cls(**checked)
    except (ValueError, TypeError, OverflowError, OSError) as error:
        if isinstance(error, DataServiceError) and not isinstance(error, ConfigError):
            raise
        cause, details = (error.message, error.details) if isinstance(error, ConfigError) else (str(error), {})
        raise ConfigError(cause if cause.startswith(title) else f"{title}: {cause}", **details) from error


def _instantiated(value: Any, context: Context) -> Any:
    """Build the components nested in the arguments of a user's class."""
    if isinstance(value, list):
        return [_instantiated(item, context) for item in value]
    if isinstance(value, str) and value.startswith(live.PREFIX):
        return live.find(value)
    if not isinstance(value, dict):
        return value
    if not is_nested_component(value):
        return {name: _instantiated(item, context) for name, item in value.items()}
    component = parse(Component, value)
    kinds = [kind for kind in BUILTIN if builtin_name(kind, component.type)]
    return create(kinds[0] if kinds else "dataset", Bound(component, context))


def is_nested_component(value: dict[str, Any]) -> bool:
    name = value.get("type")
    return "_target_" in value or (isinstance(name, str) and is_import_path(name) and value.keys() <= {"type", "args"})


def _create_users(kind: Kind, name: str, args: Any, context: Context, offered: Mapping[str, Any]) -> Any:
    try:
        target = live.find(name) if name.startswith(live.PREFIX) else context.code.load(name)
        if not inspect.isclass(target) and not inspect.isroutine(target) and not args:
            return target
        positional, keywords = ([args], {}) if isinstance(args, list) else ([], args)
        names = _signature(target).parameters
        keywords = {**{name: value for name, value in offered.items() if name in names}, **keywords}
        if kind not in ("dataset", "sampler") and not _is_factory(target, name, positional, keywords):
            return functools.partial(target, *positional, **keywords) if args else target
        # Every worker makes its own, and they must agree even if the constructor shuffles.
        seed_globals(hashing.key("construct"))
        return target(*positional, **keywords)
    except DataServiceError:
        raise
    except (Exception, SystemExit) as error:  # User code may raise anything.
        message = f"cannot create the {kind} {live.portable(name)!r}: {type(error).__name__}: {error}"
        raise ConfigError(message, traceback=traceback.format_exc()) from error


def _signature(target: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(target)
    except ValueError:  # Some built-in functions have none.
        return inspect.Signature([inspect.Parameter("input", inspect.Parameter.POSITIONAL_ONLY)])


def _is_factory(target: Any, name: str, positional: list[Any], keywords: dict[str, Any]) -> bool:
    """A class makes the operation, and so does a function that needs no more than the spec's arguments."""
    if name.startswith(live.PREFIX) and not positional and not keywords:
        return False
    if inspect.isclass(target):
        return target.__module__ != "builtins"
    try:
        _signature(target).bind(*positional, **keywords)
    except TypeError:
        return False
    return True
