"""`tzoo.register`: names a part or a plain module from a notebook, a script or a package."""

import inspect
import re
from collections.abc import Mapping
from typing import Any, TypeVar

from tzoo.core import registry, sources
from tzoo.core.errors import TzooError
from tzoo.core.options import Choice, part_class
from tzoo.core.plain import unwrapped

T = TypeVar("T")


def register(kind: str, name: str, target: T, *, summary: str = "", paper: str = "") -> T:
    """Gives `target` a name that configs can use. Registering a name again replaces it.

    The target is a `Part` of that kind, a plain `nn.Module` class (or a function that makes a
    module), or the options of a preset. It is returned unchanged.
    """
    registry.entries(kind)
    place = f"tzoo.register('{kind}', {name!r})"
    if not (isinstance(name, str) and re.fullmatch(r"\w[\w+-]*", name)):
        raise TzooError(f"{place}: a name is one word of letters, digits, '_' and '-'.")
    if isinstance(target, Mapping):
        try:
            Choice(kind).expand(target)
        except ValueError as error:
            raise TzooError(f"{place}: {error}") from None
        entry = registry.Entry(kind, name, None, place, summary, paper, options=dict(target))
    else:
        inner: Any = unwrapped(target)
        title = f"{getattr(inner, '__module__', '')}:{getattr(inner, '__name__', repr(inner))}"
        summary = summary or inspect.cleandoc(inner.__doc__ or "").partition("\n")[0]
        entry = registry.Entry(kind, name, None, place, summary, paper, title, fetch=lambda: target)
        part_class(entry)  # a target that cannot serve is refused here, and not at its first use
        sources.digests_of(target)  # before it runs, and fills any caches of its own
    registry.add(entry)
    return target
