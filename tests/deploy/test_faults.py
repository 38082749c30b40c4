import re
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from deploy.consortium import Consortium, Killed, assert_equal, edited, is_work
from toy import vectors

import unskew
from unskew.deploy.coordinator.reply_checks import checked_reply
from unskew.deploy.protocol.wire import Packet, ProtocolError
from unskew.engine.messages import Request
from unskew.errors import InputError, UnskewError

PERSONAL = {"restyle": True, "methods": {"dfl": {"personal_rounds": 1}}}


def once(moment, effect, site="b"):
    """Meddle with the first of a site's answers to a question that fits the moment."""
    pending = [effect]

    def meddle(sender, question, answer):
        return pending.pop()(answer) if pending and sender == site and moment(question) else answer

    return meddle


def second_round(question):
    return is_work(question, "train", 2)


def die(answer):
    raise Killed


def interrupted(root, moment=second_round, **settings):
    sites = Consortium(root, **settings)
    sites.meddle = once(moment, die)
    with pytest.raises(Killed):
        sites.run()
    return sites


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    sites = Consortium(tmp_path_factory.mktemp("unbroken"), **PERSONAL)
    sites.run()
    return sites.weights()


@pytest.mark.parametrize("task", ["train", "finish"])
def test_a_site_that_dies_before_its_reply_leaves_repeats_the_work(tmp_path, unbroken, task):
    sites = Consortium(tmp_path, **PERSONAL)

    def restart(answer):
        sites.sites["b"] = sites.start("b", overwrite=True)

    sites.meddle = once(lambda question: is_work(question, task, 2), restart)
    sites.run()
    assert sum(site == "b" and is_work(q, task, 2) for site, q in sites.asked) == 2
    assert_equal(sites.weights(), unbroken)


@pytest.mark.parametrize(
    "moment",
    [second_round, lambda q: is_work(q, "finish"), lambda q: q.kind == "close"],
    ids=["train", "finish", "close"],
)
def test_a_coordinator_that_dies_resumes(tmp_path, unbroken, moment):
    sites = interrupted(tmp_path, moment, **PERSONAL)
    sites.run()
    assert sum(is_work(q, "train", 1) for _, q in sites.asked) == 3
    assert_equal(sites.weights(), unbroken)
    assert unskew.load(tmp_path / "a").clients == ("a",)


def test_a_resumed_coordinator_does_without_an_absent_site(tmp_path, monkeypatch):
    # A second passes at each look at the clock, however busy the machine is.
    monkeypatch.setattr(
        "unskew.deploy.coordinator.transport.time", SimpleNamespace(monotonic=count().__next__)
    )
    sites = interrupted(tmp_path, restyle=True)
    sites.offline = {"c"}
    with pytest.raises(UnskewError, match=r"Fewer than 3 sites.*Site 'c' did not answer"):
        sites.run()
    assert set(sites.run(quorum=2)["clients"]) == {"a", "b"}
    assert [r["clients"] for r in unskew.load(sites.out).history] == [3, 2]


def test_a_site_may_come_late_but_a_revoked_one_ends_the_run(tmp_path):
    sites = interrupted(tmp_path, rounds=3)
    sites.data["d"] = vectors((60,) * 4)["d"]
    sites.sites["d"] = sites.start("d")

    def revoke(answer):
        sites.revoked.add("a")
        return answer

    sites.meddle = once(second_round, revoke)
    with pytest.raises(UnskewError, match="a was revoked, and its part cannot be taken out"):
        sites.run(quorum=3)
    assert any(site == "d" and is_work(answer, "train") for site, answer in sites.answered)

    sites.sites = {name: sites.start(name, overwrite=True) for name in "bcd"}
    sites.run()
    never = Consortium(tmp_path / "never", {name: sites.data[name] for name in "bcd"}, rounds=3)
    never.run()
    assert_equal(sites.weights(), never.weights())


def test_neither_side_resumes_with_other_settings_or_data(tmp_path):
    sites = interrupted(tmp_path)
    with pytest.raises(InputError, match="the data has changed"):
        sites.start("a", data=sites.data["b"])
    sites.study = sites.study.with_settings(seed=1)
    with pytest.raises(InputError, match="seed is 1 at the site and 0 in the run"):
        sites.start("a")
    with pytest.raises(InputError, match="seed was 0, not 1"):
        sites.run()


def test_a_new_run_replaces_a_sites_state_only_with_its_leave(tmp_path):
    sites = interrupted(tmp_path)
    with pytest.raises(UnskewError, match="it holds another run"):
        sites.run(overwrite=True)
    sites.sites = {name: sites.start(name, overwrite=True) for name in sites.sites}
    assert len(sites.run()["clients"]) == 3


def with_values(answer, **values):
    return edited(answer, values=answer.body["values"] | values)


BAD_REPLIES = {
    "is not declared": lambda a: edited(a, {"features": torch.zeros(3)}),
    "is missing": lambda a: Packet(a.kind, a.body, dict(list(a.tensors.items())[1:])),
    "not float32[3]": lambda a: edited(a, {"head.bias": torch.zeros(1)}),
    "is float64[3]": lambda a: edited(a, {"head.bias": torch.zeros(3).double()}),
    "is not finite": lambda a: edited(a, {"head.bias": torch.full([3], torch.inf)}),
    "is negative": lambda a: edited(a, {"extractor.0.running_var": -torch.ones(6)}),
    "counts 1000000 examples": lambda a: edited(a, examples=10**6),
    "examples is malformed": lambda a: edited(a, examples=-1),
    "in round 1, not train in round 2": lambda a: edited(a, round=1),
    "another run": lambda a: edited(a, run="earlier"),
    "wrong snapshot": lambda a: edited(a, version=7),
    "losses is missing": lambda a: with_values(a, losses=None),
    "a value is not finite": lambda a: (
        with_values(a, steps=777).encode().replace(b": 777", b": NaN")
    ),
    "number of candidates": lambda a: with_values(
        a, validation={"count": 9, "metric": [1, 1], "loss": [0, 0]}
    ),
    "unreadable": lambda a: a.encode()[:-1],
}


@pytest.fixture(scope="module")
def refused(tmp_path_factory):
    """A run in whose second round site b refused, though it had a good reply."""
    sites = Consortium(tmp_path_factory.mktemp("refusal"), method="fedavg", select="last")
    sites.meddle = once(second_round, lambda _: Packet("objection", {"reason": "\x1b[2Jbusy"}))
    sites.run(quorum=2)
    assert sites.incidents() == ["Site 'b' refused: ?[2Jbusy."]
    assert [record["clients"] for record in unskew.load(sites.out).history] == [3, 2]
    return sites


@pytest.mark.parametrize("reason", BAD_REPLIES)
def test_each_kind_of_bad_reply_is_rejected(refused, reason):
    good = next(answer for site, answer in refused.answered if site == "b" and second_round(answer))

    def check(answer):
        packet = Packet.decode(answer.encode() if isinstance(answer, Packet) else answer)
        request, schema = Request("b", "train", 2, validate=True), refused.sites["b"].preview
        checked_reply(packet, request, good.body["run"], good.body["examples"], schema)

    check(good)
    with pytest.raises(ProtocolError, match=re.escape(reason)):
        check(BAD_REPLIES[reason](good))


@pytest.mark.parametrize("reason", ["counts 1000000 examples", "unreadable"])
def test_a_bad_reply_is_logged_and_never_averaged(tmp_path, refused, reason):
    sites = Consortium(tmp_path, method="fedavg", select="last")
    sites.meddle = once(second_round, BAD_REPLIES[reason])
    sites.run(quorum=2)
    (incident,) = sites.incidents()
    assert incident.startswith("Site 'b' sent a reply that was rejected") and reason in incident
    assert_equal(sites.weights(), refused.weights())


def test_an_absurd_size_is_refused_on_joining(tmp_path):
    sites = Consortium(tmp_path)
    sites.meddle = once(lambda q: q.kind == "join", lambda a: edited(a, examples=10**15))
    with pytest.raises(UnskewError, match=r"Site 'b'.*examples is malformed"):
        sites.run()


def test_repeating_an_interrupted_overwrite_goes_on_with_its_run(tmp_path, unbroken):
    sites = Consortium(tmp_path, **PERSONAL)
    sites.meddle = once(second_round, die)
    with pytest.raises(Killed):
        sites.run(overwrite=True)
    sites.run(overwrite=True)
    assert sum(is_work(q, "train", 1) for _, q in sites.asked) == 3
    assert_equal(sites.weights(), unbroken)


def test_a_round_that_a_site_did_not_validate_is_marked_and_not_selected(tmp_path):
    data = vectors((90, 90))
    data["a"] = data["a"][0] + 20 * np.eye(6)[data["a"][1]], data["a"][1]
    sites = Consortium(tmp_path, data, method="fedavg", rounds=3, metric="accuracy")
    sites.meddle = once(second_round, lambda _: Packet("objection", {"reason": "busy"}))
    results, history = sites.run(quorum=1), unskew.load(sites.out).history
    assert [record.get("absent") for record in history] == [1, None, None]
    assert history[0]["validation"] > max(record["validation"] for record in history[1:])
    assert results["selected_round"] > 1
