"""Imports Lightning ahead of its use."""

import importlib


def import_lightning() -> None:
    importlib.import_module("lightning.pytorch")
