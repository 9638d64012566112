"""Pages and schemas that are made from the registry."""
