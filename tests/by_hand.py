"""The engine's client half alone, and rounds played by hand."""

import numpy as np
from toy import QUICK, vectors

import unskew
from unskew.data import load_federation
from unskew.engine.client.runtime import ClientRuntime
from unskew.engine.messages import Request
from unskew.runs.folder import RunFolder
from unskew.workflows.choose_settings import choose_settings
from unskew.workflows.preparation import prepare


def make_runtime(out, source=None, **settings):
    """The site half alone, with every example used for training."""
    run_config = choose_settings(QUICK | {"validation_share": 0, "test_share": 0} | settings)
    federation = load_federation(vectors() if source is None else source, run_config.settings)
    run_config = prepare(run_config, federation)
    initial_model = run_config.build(federation.spec, len(federation.classes))
    return ClientRuntime(initial_model, federation, run_config.settings, RunFolder(out))


def play_round(runtime, server, round):
    """One round by hand: the messages, the replies and the server's next state."""
    rng = np.random.default_rng(0)
    version = round - 1 if any(runtime.folder.clients.glob("*/state-*")) else 0
    messages = {name: runtime.method.send(server, name, rng) for name in runtime.federation.clients}
    replies = runtime.handle(
        [Request(name, "train", round, version, tensors=sent) for name, sent in messages.items()]
    )
    updates = [unskew.Update(reply.client, reply.examples, reply.tensors) for reply in replies]
    return messages, replies, runtime.stages.rounds.merge(server, updates, rng)
