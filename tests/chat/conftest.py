from types import SimpleNamespace

import pytest
import torch

from tests.chat.checkpoints import chat_checkpoint
from tests.cli.conftest import cli  # noqa: F401


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    torch.manual_seed(0)
    model, tokenizer = chat_checkpoint(folder)
    return SimpleNamespace(source=f"hf:{folder}", model=model, tokenizer=tokenizer)
