"""How a module or a part says what it can do."""


def declares(module: object, capability: str) -> bool:
    """Whether the module's own class sets `capability`. A subclass may do more than its base."""
    return bool(vars(type(module)).get(capability, False))


def overrides(part: object, base: type, method: str) -> bool:
    """Whether the part provides an optional method of its base class."""
    return getattr(type(part), method) is not getattr(base, method)
