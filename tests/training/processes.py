"""Real processes, forked from one server so that Lightning is imported once."""

import multiprocessing
import os
import pickle
import socket
import traceback

import torch

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [
        "tests.training.runs",
        "tzoo.training.fitting",
        "tzoo.training.evaluation",
        "torch.distributed.fsdp",
        "pytest",
    ]
)


class Child:
    def __init__(self, function, *arguments, env=()):
        self.pipe, end = _FORKS.Pipe(duplex=False)
        variables = os.environ | dict(env)
        self.process = _FORKS.Process(target=_call, args=(end, variables, function, arguments))
        self.process.start()
        end.close()

    def outcome(self, seconds=300):
        """What the function returned or raised; None if the process died."""
        try:
            assert self.pipe.poll(seconds), "the process hangs"
            return pickle.loads(self.pipe.recv_bytes())
        except EOFError:
            return None
        finally:
            self.process.join(10)
            self.process.kill()


def _call(pipe, variables, function, arguments):
    os.environ.update(variables)
    torch.set_num_threads(1)
    try:
        outcome = function(*arguments)
    except BaseException as error:
        error.add_note(traceback.format_exc())
        outcome = error
    pipe.send_bytes(pickle.dumps(outcome))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start_job(count, function, *arguments):
    """`count` ranks, with the variables that torchrun would give them."""
    shared = {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    return [
        Child(function, *arguments, env=shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)})
        for rank in range(count)
    ]


def on_ranks(count, function, *arguments):
    """Rank 0's result."""
    outcomes = [child.outcome() for child in start_job(count, function, *arguments)]
    if errors := [outcome for outcome in outcomes if isinstance(outcome, BaseException)]:
        raise min(errors, key=lambda error: "lost contact" in str(error))  # the cause comes first
    return outcomes[0]
