import pytest

pieces = pytest.importorskip("flwr.supercore.inflatable.inflatable_utils")


def test_a_late_piece_is_asked_for_again_within_a_fraction_of_a_second(monkeypatch):
    from unskew.deploy.flower.patches import quicken_retries

    waits, answers = [], iter([None, b"piece"])

    def pull(name):
        if (content := next(answers)) is None:
            raise pieces.ObjectUnavailableError(name)
        return content

    class Event(pieces.threading.Event):
        def wait(self, timeout=None):
            return super().wait() if timeout is None else waits.append(timeout)

    monkeypatch.setattr(pieces.threading, "Event", Event)
    quicken_retries()
    assert pieces.pull_objects(["a"], pull) == {"a": b"piece"}
    assert waits == [pytest.approx(0.04, rel=0.21)]
