"""Momentum at the server, which carries the sites' common progress from round to round."""

from unskew.encoders.normalisation import is_statistic
from unskew.tensors import Tensors, section


def accelerated(server: Tensors, mean: Tensors, momentum: float) -> Tensors:
    """Nesterov's step, with the change from the server's weights to the mean as the gradient."""
    state: Tensors = {}
    for name, value in mean.items():
        # Statistics are measured, not learned: momentum could push a variance below zero.
        if momentum and value.is_floating_point() and not is_statistic(name):
            velocity = momentum * server.get(f"velocity/{name}", 0) + (value - server[name])
            state |= {name: value + momentum * velocity, f"velocity/{name}": velocity}
    return state


def last_mean(server: Tensors, momentum: float) -> Tensors:
    """The weights before Nesterov's look ahead, which are those that the statistics belong to."""
    velocities = section(server, "velocity/")
    return {name: server[name] - momentum * velocity for name, velocity in velocities.items()}
