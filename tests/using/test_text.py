"""A column of free text, through a small made-up sentence encoder."""

import json
import shutil

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from deploy.post import Study
from patients import predicted, solve
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import BertConfig, BertModel

import unskew
from unskew.inputs.texts.encoder import sentence_encoder

pytestmark = pytest.mark.filterwarnings("ignore::unskew.UnskewWarning")
FILLERS = [f"word{k}" for k in range(30)]
WINDOW = 16


def save_encoder(folder, seed=0):
    words = ["[UNK]", "[CLS]", "tumour", "clear", "zebediah", *FILLERS]
    tokenizer = Tokenizer(models.WordLevel({word: k for k, word in enumerate(words)}, "[UNK]"))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("[CLS] $A", None, [("[CLS]", 1)])
    torch.manual_seed(seed)
    sizes = {"hidden_size": 48, "num_hidden_layers": 1, "intermediate_size": 8}
    config = BertConfig(vocab_size=len(words), max_position_embeddings=WINDOW, **sizes)
    BertModel(config).save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    (folder / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode_mean_tokens": True}))
    (folder / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": WINDOW}))
    (folder / "modules.json").write_text("[]")
    return str(folder)


def notes(count=360, seed=0, words=5):
    """The last word tells the label."""
    rng = np.random.default_rng(seed)
    is_ill = rng.random(count) < 0.5
    texts = [" ".join([*rng.choice(FILLERS, words), "tumour" if k else "clear"]) for k in is_ill]
    labels = np.where(is_ill, "ill", "well")
    return pd.DataFrame({"client": np.resize([*"abc"], count), "note": texts, "label": labels})


ROWS, NEW = notes(), notes(90, 1)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="module")
def run(tmp_path_factory, model):
    return solve(ROWS, tmp_path_factory.mktemp("run"), text_model=model, diagnostics=True)


def score(run):
    return np.mean([site["estimate"]["score"] for site in run.results["clients"].values()])


def test_prose_is_found_without_a_flag_and_predicts(run):
    assert score(run) > 0.97
    assert (run.predict(NEW[["note"]], "a") == NEW["label"]).all()
    assert run.predict(pd.DataFrame({"age": [3], "said": ["word1 word2 tumour"]}))[0] == "ill"
    assert unskew.evaluate(run, NEW, client="b")["mean"]["accuracy"] == 1


def test_the_end_of_a_long_note_counts(tmp_path, model):
    assert score(solve(notes(600, words=2 * WINDOW + 3), tmp_path, text_model=model)) > 0.9


def test_a_vector_is_the_mean_of_the_tokens(model):
    states = BertModel.from_pretrained(model)(torch.tensor([[1, 2, 3]])).last_hidden_state
    expected = torch.nn.functional.normalize(states.mean(1)).detach()
    found = sentence_encoder(model).embed(["Tumour clear", "word1 " * 50])
    np.testing.assert_allclose(found[:1], expected, atol=1e-6)


def test_random_labels_score_chance_with_several_notes_a_patient(tmp_path, model):
    rng, rows = np.random.default_rng(0), notes(150, words=9)
    rows = rows.assign(label=rng.permutation(rows["label"]), patient_id=rows.index)
    rows = pd.concat([rows.assign(note=rows["note"] + f" word{k}") for k in range(4)])
    assert abs(score(solve(rows.reset_index(drop=True), tmp_path, text_model=model)) - 0.5) < 0.1


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet"])
def test_the_same_notes_saved_another_way_give_the_same(run, tmp_path, model, suffix):
    rows = ROWS.assign(note=ROWS["note"].str.replace(" ", " \n", n=2).str.upper(), age=3)
    save = {"csv": "to_csv", "xlsx": "to_excel", "parquet": "to_parquet"}[suffix]
    getattr(rows.sample(frac=1, random_state=0), save)(tmp_path / f"t.{suffix}", index=False)
    given = {"text_model": model, "column": {"text": "note"}}
    other = solve(tmp_path / f"t.{suffix}", tmp_path / "run", **given)
    pd.testing.assert_frame_equal(predicted(other, NEW), predicted(run, NEW), atol=1e-3)


def test_one_odd_note_barely_moves_the_others(run, tmp_path, model):
    rows = ROWS.assign(note=ROWS["note"].mask(ROWS.index == 0, "☃ zebediah " * 999))
    other = solve(rows, tmp_path, text_model=model)
    assert (predicted(other, NEW)["p_ill"] - predicted(run, NEW)["p_ill"]).abs().max() < 0.05


def test_no_word_leaves_a_site_of_a_study(run, tmp_path, model):
    rows = ROWS.assign(note="zebediah " + ROWS["note"])
    rows.to_csv(tmp_path / "rows.csv", index=False)
    study = Study(tmp_path, tmp_path / "rows.csv", ["ill", "well"], text_model=model)
    study.run(min_count=5)
    assert (predicted(study.kits["a"] / "run", rows)["label"] == rows["label"]).mean() > 0.97
    files = [*study.folder.rglob("*"), *tmp_path.glob("?/sent.jsonl"), *run.path.rglob("*")]
    held = [file.read_bytes() for file in files if file.is_file()]
    assert not any(word in each for each in held for word in (b"zebediah", b"tumour", b"word1"))


def test_the_export_takes_the_vectors(run, tmp_path, model):
    unskew.export(run, out=tmp_path / "a.onnx", client="a")
    vectors = sentence_encoder(model).embed([*NEW["note"]])
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    (found,) = session.run(["probabilities"], {"input": vectors})
    np.testing.assert_allclose(found[:, 0], predicted(run, NEW)["p_ill"], atol=1e-4)


def test_other_weights_are_refused_later(tmp_path, model):
    run = solve(ROWS, tmp_path / "run", text_model=str(shutil.copytree(model, tmp_path / "model")))
    save_encoder(tmp_path / "model", seed=1)
    sentence_encoder.cache_clear()
    with pytest.raises(unskew.InputError, match="not those that the run was trained with"):
        run.predict(NEW)


@pytest.mark.parametrize(
    ("rows", "column", "message"),
    [
        (
            ROWS.assign(note=ROWS["note"].mask(ROWS.index == 7, " ")),
            "note",
            "row 7: the text is em",
        ),
        (ROWS.assign(note=ROWS["note"].mask(ROWS.index == 7, "a " * 200_000)), "note", "over 200,"),
        (ROWS, "notes", "no column 'notes' of text. Did you mean 'note'"),
        (ROWS.assign(weight=ROWS.index / 7), "weight", "weight holds numbers"),
    ],
)
def test_what_is_no_text_is_refused(tmp_path, model, rows, column, message):
    with pytest.raises(unskew.InputError, match=message):
        solve(rows, tmp_path, text_model=model, column={"text": column})
