"""What a package shows to its users."""

from functools import cached_property
from inspect import isclass, isfunction

_METHODS = (property, cached_property, classmethod, staticmethod)


def undescribed(values):
    """The classes, functions and public methods among these that have no docstring."""
    bare = []
    for value in values:
        if (isclass(value) or isfunction(value)) and not _written(value):
            bare.append(value.__name__)
        for name, member in vars(value).items() if isclass(value) else ():
            method = isfunction(member) or isinstance(member, _METHODS)
            # An override is described by the class that it extends, and a check by its name.
            own = not any(hasattr(base, name) for base in value.__bases__)
            if method and own and not name.startswith(("_", "test_")) and not member.__doc__:
                bare.append(f"{value.__name__}.{name}")
    return bare


def _written(value):
    """Dataclasses and named tuples get a docstring of their signature, which tells nothing."""
    return bool(value.__doc__) and not value.__doc__.startswith(f"{value.__name__}(")


def is_error(value):
    return isinstance(value, type) and issubclass(value, Exception)
