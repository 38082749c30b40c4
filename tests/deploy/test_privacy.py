"""What a site lets out, whatever the coordinator asks."""

import pytest
import torch
from deploy.consortium import (
    OPEN,
    SETTINGS,
    Consortium,
    Killed,
    assert_equal,
    edited,
    is_work,
    weights,
)
from toy import vectors

import unskew
from unskew.deploy.protocol.wire import Packet
from unskew.deploy.site.consent import Consent
from unskew.deploy.site.preview import preview
from unskew.errors import InputError, UnskewError


def test_only_a_site_that_opts_in_sends_its_extractor_and_statistics(tmp_path):
    sites = Consortium(tmp_path, consent=Consent(), restyle=True)
    sites.sites["b"] = sites.start("b", consent=OPEN)
    listed = {name: "\n".join(preview(site)) for name, site in sites.sites.items()}
    assert set(sites.run()["clients"]) == {"a", "b", "c"}

    def sections(site):
        return {name.replace("/", ".").split(".")[0] for name in sites.names_sent(site)}

    assert sections("a") == {"extractor", "head"}
    assert sections("b") == {"extractor", "head", "specific", "style", "styles"}
    for site in "ab":
        names = {line.split()[0] for line in listed[site].splitlines() if line.startswith("    ")}
        assert names == sites.names_sent(site)


def test_settings_that_average_the_specific_extractor_need_consent(tmp_path):
    with pytest.raises(InputError, match="--share extractor"):
        Consortium(tmp_path, consent=Consent(), methods={"dfl": {"invariant_aggregation": False}})


def test_fedbn_has_no_shared_model_unless_every_site_opts_in(tmp_path):
    sites = Consortium(tmp_path, method="fedbn")
    sites.sites["b"] = sites.start("b", consent=Consent())
    results = sites.run()
    assert not any("running_mean" in name for name in sites.names_sent("b"))
    assert results["accuracy"]["shared"] is None
    assert results["accuracy"]["own"] is not None


def test_small_counts_stay_at_the_site(tmp_path):
    data = vectors((200, 21))
    sites = Consortium(tmp_path, data, Consent(min_count=8), method="fedavg")
    sent = sites.run()["clients"]
    kept = {name: unskew.load(tmp_path / name).results["clients"][name] for name in data}

    cells = torch.tensor(kept["a"]["confusion"])
    assert (cells >= 8).any() and ((cells > 0) & (cells < 8)).any()
    told = (a.body.get("values", {}) for site, a in sites.answered if site == "a")
    (test,) = (values["test"] for values in told if "test" in values)
    assert test["confusion"] == (cells * (cells >= 8)).tolist()
    assert sent["a"]["confusion"] is None
    assert 0 < kept["b"]["test"] < 8 and kept["b"]["accuracy"] is not None
    assert [sent["b"][key] for key in ("test", "accuracy", "shared")] == [0, None, None]
    validated = {site for site, a in sites.answered if "validation" in a.body.get("values", {})}
    assert validated == {"a"}


def test_fedgen_is_not_told_of_a_rare_class(tmp_path):
    x, y = vectors()["a"]
    y[12:] = y[12:].clip(1)
    options = {"fedgen": {"generator_steps": 1}}
    sites = Consortium(tmp_path, {"a": (x, y)}, Consent(), method="fedgen", methods=options)
    assert 0 in sites.sites["a"].data.clients["a"].train.labels
    sites.run(classes=list("012"))
    counts = [a.tensors["labels/counts"] for _, a in sites.answered if is_work(a, "train")]
    assert counts[0][0] == 0 and counts[0][1] > 5


def test_a_site_too_small_to_hide_in_does_not_join(tmp_path):
    with pytest.raises(InputError, match="--min-count 100"):
        Consortium(tmp_path, consent=Consent(min_count=100))


def test_an_error_at_a_site_reveals_no_path(tmp_path, caplog):
    sites = Consortium(tmp_path)

    def damage_the_snapshot(site, question, answer):
        if site == "a" and is_work(question, "train", 1):
            (tmp_path / "a/clients/a/state-1.safetensors").write_text("damaged")
        return answer

    sites.meddle = damage_the_snapshot
    with pytest.raises(UnskewError, match="Site 'a' refused: it failed") as failure:
        sites.run()
    assert "state-1" in caplog.text
    assert "state-1" not in f"{failure.value} {[answer.body for _, answer in sites.answered]}"


@pytest.fixture(scope="module")
def joined(tmp_path_factory):
    """A site that holds personal snapshots, and the last training request that it got."""
    sites = Consortium(tmp_path_factory.mktemp("joined"), methods={"dfl": {"personal_rounds": 1}})

    def stop(site, question, answer):
        if is_work(question, "finish"):
            raise Killed
        return answer

    sites.meddle = stop
    with pytest.raises(Killed):
        sites.run()
    return sites.sites["a"], next(q for s, q in sites.asked if s == "a" and is_work(q, "train", 2))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"task": "_validation"}, "there is no _validation"),
        ({"version": "../../b/clients/b/state-1"}, "version is malformed"),
        ({"version": 3}, "there is no train of round 2 from 3"),
        ({"round": 3}, "there is no train of round 3"),
        ({"round": -1}, "round is malformed"),
        ({"task": "personalise", "round": 1}, "there is no personalise of round 1"),
        ({"task": "personalise", "version": 3}, "there is no personalise of round 2 from 3"),
        ({"task": "finish", "candidate": 99}, "there is no candidate"),
        ({"run": "other"}, "another run"),
        ({"tensors": {"head.bias": torch.zeros(1)}}, "head.bias is float32[1], not float32[3]"),
        ({"tensors": {"peer/0/x": torch.tensor(torch.nan)}}, "not finite"),
    ],
)
def test_a_site_refuses_a_request_outside_the_protocol(joined, change, reason):
    site, request = joined
    answer = Packet.decode(site.answer(edited(request, **change).encode()))
    assert reason in answer.body["reason"]
    assert not answer.tensors


@pytest.mark.parametrize("content", [b"", b"\xff" * 40, Packet("run").encode()])
def test_a_site_survives_noise(joined, content):
    site, request = joined
    assert Packet.decode(site.answer(content)).kind == "objection"
    assert Packet.decode(site.answer(request.encode())).kind == "work"


def listed(site):
    return {line.split()[0] for line in preview(site) if line.startswith("    ")}


@pytest.mark.parametrize(
    ("method", "consents"),
    [
        ("scaffold", ["control"]),
        ("fedproto", ["prototypes"]),
        ("own_methods:Ridge", ["gram"]),
        ("own_methods:Recentred", ["logits"]),
        ("own_methods:Telling", ["extra", "private"]),
    ],
)
def test_a_site_joins_only_with_the_consents_and_sends_what_it_listed(tmp_path, method, consents):
    flags = " ".join(f"--share {name}" for name in consents)
    with pytest.raises(InputError, match=f"Allow them with {flags};"):
        Consortium(tmp_path / "refusing", method=method)
    sites = Consortium(tmp_path / "real", consent=Consent(others=tuple(consents)), method=method)
    sites.run()
    assert listed(sites.sites["a"]) == sites.names_sent("a")

    machine = {"executor": "clients", "threads": 1, "workers": 1, "device": "cpu"}
    run = unskew.train(sites.data, out=tmp_path / "run", method=method, **SETTINGS | machine)
    assert_equal(sites.weights(), weights(run.path, [run.path]))


def test_a_class_with_few_examples_is_hidden_from_what_a_method_measures(tmp_path):
    x, y = vectors()["a"]
    y[12:] = y[12:].clip(1)
    consent = Consent(others=("prototypes",))
    sites = Consortium(tmp_path, {"a": (x, y)}, consent, method="fedproto")
    assert 0 in sites.sites["a"].data.clients["a"].train.labels
    sites.run(classes=list("012"))
    sent = next(a.tensors for _, a in sites.answered if is_work(a, "train"))
    assert sent["class/held"].tolist() == [False, True, True]
    assert sent["class/means"].any(1).tolist() == [False, True, True]


class Waiting(unskew.Method):
    """Sends its head only once it has private state, so that no dry run shows it."""

    def reply(self, weights, private, class_counts):
        late = {"late/head": weights["head.bias"]} if private else {}
        return {"seen/round": torch.ones(1)}, weights | late


def test_a_tensor_that_the_dry_run_did_not_list_never_leaves(tmp_path):
    sites = Consortium(tmp_path, method=f"{__name__}:Waiting")
    with pytest.raises(UnskewError, match="late/head, which is not declared"):
        sites.run()
    assert "late/head" not in sites.names_sent("a")


def test_a_misspelt_consent_is_refused(tmp_path):
    with pytest.raises(unskew.InputError, match="Did you mean 'extractor'"):
        Consortium(tmp_path, consent=Consent(others=("extracter",)))
