"""Seconds per FedAvg round in unskew, fluke, Flower's simulation and a plain loop.

    pip install fluke-fl 'flwr[simulation]'
    python benchmarks/peers.py [--clients 20 500] [--backbones tiny cnn]

The work is that of speed.py: 320 images a client, and every client in every round. Each contender
is a new process with all the cores, and its start is left out. Run it on an idle machine.
"""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
from speed import (
    BATCH,
    CLASSES,
    LR,
    WARM_UP,
    as_tensors,
    clients,
    ours,
    plain_loop,
    plain_network,
    train_one_epoch,
)


def plain(count: int, backbone: str, rounds: int) -> list[float]:
    return plain_loop(clients(count), backbone, rounds, "cpu")


def unskew(count: int, backbone: str, rounds: int) -> list[float]:
    return ours(clients(count), backbone, rounds, "cpu", "fedavg")


def fluke(count: int, backbone: str, rounds: int) -> list[float]:
    from fluke import DDict, FlukeENV
    from fluke.algorithms.fedavg import FedAVG
    from fluke.data import DataSplitter, DummyDataContainer, FastDataLoader
    from fluke.utils import FederationObserver

    timings = []

    class Clock(FederationObserver):
        def start_round(self, round, global_model):
            timings.append(time.perf_counter())

        def end_round(self, round):
            timings[-1] = time.perf_counter() - timings[-1]

    loaders = [
        FastDataLoader(*as_tensors(*each), num_labels=CLASSES, batch_size=BATCH, shuffle=True)
        for each in clients(count).values()
    ]
    client = DDict(batch_size=BATCH, local_epochs=1, loss="CrossEntropyLoss")
    client |= {"optimizer": DDict(lr=LR), "scheduler": DDict(step_size=1, gamma=1)}
    FlukeENV().set_eval_cfg(pre_fit=False, post_fit=False, server=False, locals=False)
    algorithm = FedAVG(
        count,
        DataSplitter(DummyDataContainer(loaders, [None] * count, None, CLASSES)),
        DDict(client=client, server=DDict(weighted=True), model=plain_network(backbone)),
    )
    algorithm.set_callbacks(Clock())
    algorithm.run(rounds, eligible_perc=1.0)
    return timings[WARM_UP:]


def flower(count: int, backbone: str, rounds: int) -> list[float]:
    """A Ray actor for each core. Each client reads its images from a file."""
    os.environ |= {"FLWR_TELEMETRY_ENABLED": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
    from flwr.clientapp import ClientApp
    from flwr.serverapp import ServerApp
    from flwr.serverapp.strategy import FedAvg
    from flwr.simulation import run_simulation

    server, client, ends = ServerApp(), ClientApp(), []
    scratch = tempfile.TemporaryDirectory()
    folder = Path(scratch.name)
    for number, (x, y) in enumerate(clients(count).values()):
        np.save(folder / f"{number}-x.npy", x)
        np.save(folder / f"{number}-y.npy", y)

    @client.train()
    def train(message, context):
        number, model = context.node_config["partition-id"], plain_network(backbone)
        model.load_state_dict(message.content["arrays"].to_torch_state_dict())
        x, y = as_tensors(*(np.load(folder / f"{number}-{part}.npy") for part in "xy"))
        train_one_epoch(model, x, y)
        size = MetricRecord({"num-examples": len(x)})
        content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": size})
        return Message(content, reply_to=message)

    @server.main()
    def serve(grid, context):
        strategy = FedAvg(fraction_evaluate=0, min_train_nodes=count, min_available_nodes=count)
        first = ArrayRecord(plain_network(backbone).state_dict())
        strategy.start(grid, first, rounds, evaluate_fn=lambda *_: ends.append(time.perf_counter()))

    with scratch:
        resources = {"client_resources": {"num_cpus": 1, "num_gpus": 0}}
        run_simulation(server, client, count, backend_config=resources)
    return np.diff(ends)[WARM_UP:].tolist()


CONTENDERS = {each.__name__: each for each in (plain, fluke, flower, unskew)}


def seconds(contender: str, count: int, backbone: str) -> float:
    here = Path(__file__).parent.resolve()
    command = [sys.executable, __file__, "--alone", contender, "--clients", str(count)]
    environment = os.environ | {"PYTHONPATH": str(here)}  # for Ray's actors
    done = subprocess.run(
        [*command, "--backbones", backbone], env=environment, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr)
    return float(done.stdout.split()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--clients", type=int, nargs="+", default=[20, 500])
    parser.add_argument("--backbones", nargs="+", default=["tiny"])
    parser.add_argument("--alone", choices=CONTENDERS, help="run only this one, in this process")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    if not arguments.alone:
        print("backbone,clients", *CONTENDERS, sep=",")
    for backbone, count in itertools.product(arguments.backbones, arguments.clients):
        if arguments.alone:
            rounds = WARM_UP + (5 if count < 100 else 1)
            print(statistics.median(CONTENDERS[arguments.alone](count, backbone, rounds)))
        else:
            cells = (f"{seconds(each, count, backbone):.3f}" for each in CONTENDERS)
            print(backbone, count, *cells, sep=",", flush=True)


if __name__ == "__main__":
    main()
