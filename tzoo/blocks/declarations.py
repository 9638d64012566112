"""How a module or a part says what it can do."""


def declares(module: object, capability: str) -> bool:
    """Whether its own class sets the flag. It is not inherited: a subclass may mix tokens."""
    # Not `vars(...).get`, which torch.compile cannot trace once any dict has been changed.
    return capability in vars(type(module)) and bool(getattr(type(module), capability))


def overrides(part: object, base: type, method: str) -> bool:
    """Whether the part provides an optional method of its base class."""
    return getattr(type(part), method) is not getattr(base, method)
