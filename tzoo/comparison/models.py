"""The models that `tzoo bench` is asked about."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tzoo.comparison.experiment import read_experiment
from tzoo.comparison.planning import Planner
from tzoo.core.documents import read_yaml
from tzoo.core.shipped import shipped_configs
from tzoo.hub import sources
from tzoo.models.base import Family
from tzoo.training.any_config import read_config
from tzoo.training.config import Pretrained, Run
from tzoo.training.setup import prepare


def models_of(source: str, overrides: Mapping[str, Any]) -> dict[str, Family]:
    """The options of each variant of an experiment, or of the one model of any other source."""
    file = Path(source) if Path(source).is_file() else shipped_configs().get(source)
    if file and "base" in read_yaml(file):
        planner = Planner(read_experiment(file, overrides), None, local=False)
        lasts = {it.title: it.recipes[0].stages[-1].name for it in planner.plan().variants}
        return {name: planner.setups[stage].options for name, stage in lasts.items()}
    config = read_config(source, overrides)
    if isinstance(config, Pretrained):
        return {source: sources.options_of(config.source, **config.changes)}
    return {source: prepare(config).options if isinstance(config, Run) else config}
