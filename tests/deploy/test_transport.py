import time

from unskew.deploy.coordinator.transport import send_and_receive
from unskew.deploy.protocol.wire import Packet


class Echo:
    """Site `slow` answers one call late, and `off` is offline."""

    def __init__(self):
        self.sent, self.ready, self.held = 0, {}, {}

    def members(self):
        return {"quick", "slow", "off"}

    def online(self):
        return {"quick", "slow"}

    def send(self, site, content, seconds):
        self.sent += 1
        if site == "slow":
            self.ready |= self.held
        (self.held if site == "slow" else self.ready)[str(self.sent)] = content
        return str(self.sent)

    def receive(self):
        ready, self.ready = self.ready, {}
        return ready


def ask(*sites):
    def dialogue():
        return (yield Packet("ping")).kind

    return {site: dialogue() for site in sites}


def test_a_late_answer_does_not_count_for_the_next_call():
    transport = Echo()
    for _ in range(2):
        responses = send_and_receive(transport, ask("quick", "slow"), 1, 0.2)
        assert (responses.answers, responses.absent) == ({"quick": "ping"}, {"slow"})


def test_only_a_site_that_was_gone_before_is_not_waited_for():
    began = time.monotonic()
    send_and_receive(Echo(), ask("quick", "off"), 1, 0.2)
    assert time.monotonic() - began >= 0.2
    assert send_and_receive(Echo(), ask("quick", "off"), 1, 60, frozenset({"off"})).absent == {
        "off"
    }
    assert time.monotonic() - began < 30
