import time

from unskew.deploy.roll import call_roll
from unskew.deploy.wire import Packet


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
    link = Echo()
    for _ in range(2):
        roll = call_roll(link, ask("quick", "slow"), 1, 0.2)
        assert (roll.answers, roll.absent) == ({"quick": "ping"}, {"slow"})


def test_only_a_site_that_was_gone_before_is_not_waited_for():
    began = time.monotonic()
    call_roll(Echo(), ask("quick", "off"), 1, 0.2)
    assert time.monotonic() - began >= 0.2
    assert call_roll(Echo(), ask("quick", "off"), 1, 60, frozenset({"off"})).absent == {"off"}
    assert time.monotonic() - began < 30
