"""Tables of features: every way to save one gives the same numbers."""

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from patients import table

import unskew
from unskew.config.data import DataSettings
from unskew.data import concatenate, load_federation
from unskew.data.scaling import Spread
from unskew.data.sheets.batches import read_batches


def load(source, **settings):
    return load_federation(source, DataSettings(**settings))


def everything(federation):
    parts = [e for client in federation.clients.values() for e in client.splits().values()]
    return np.concatenate([np.c_[e.inputs(), e.labels] for e in parts if len(e)])


def saved(frame, path, **options):
    frame.to_csv(path, index=False, **options)
    return path


def as_excel_saves_csv(frame, folder):
    text = frame.to_csv(index=False, sep=";", decimal=",", lineterminator="\r\n", na_rep="n/a")
    (folder / "t.csv").write_bytes(f"\ufeffWard 3;;\r\n\r\n{text};;;;\r\n".encode())
    return folder / "t.csv"


def as_workbook(frame, folder):
    book = openpyxl.Workbook()
    book.active.append(["Notes on the study"])
    sheet = book.create_sheet("patients")
    for row in [["Ward 3"], [], list(frame), *frame.replace({np.nan: None}).values.tolist()]:
        sheet.append(row)
    book.save(folder / "t.xlsx")
    return folder / "t.xlsx"


def as_parquet(frame, folder):
    frame.astype({"pain": "category"}).to_parquet(folder / "t.parquet")
    return folder / "t.parquet"


def with_index_and_other_order(frame, folder):
    frame = frame.assign(pain=frame.pain.str.upper() + " ")
    frame[list(frame)[::-1]].rename(columns=str.title).to_csv(folder / "t.csv")
    return folder / "t.csv"


def as_file_per_client(frame, folder):
    for name, rows in frame.groupby("client"):
        saved(rows.drop(columns="client"), folder / f"{name}.csv")
    return folder


def as_pairs(frame, _):
    return {n: (r.drop(columns=["client", "label"]), r.label) for n, r in frame.groupby("client")}


FORMS = [as_excel_saves_csv, as_workbook, as_parquet, with_index_and_other_order]
FORMS += [as_file_per_client, as_pairs, lambda frame, folder: saved(frame, folder / "t.csv")]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_splits_and_features(form, tmp_path):
    frame = table(count=60)
    np.testing.assert_array_equal(everything(load(form(frame, tmp_path))), everything(load(frame)))


def test_features_by_hand():
    frame = pd.DataFrame({"dose": [1, 3, None] * 6, "sex": ["f", "m"] * 9, "ward": "3"})
    frame = frame.assign(client=["a"] * 9 + ["b"] * 9, label=["x", "y"] * 9, split="train")
    data = load(frame, validation_share=0)
    assert data.spec.columns == ("dose", "dose is missing", "sex=f", "sex=m")
    expected = [[-1, -1 / 3, 0.5, -0.5], [1, -1 / 3, -0.5, 0.5], [0, 2 / 3, 0.5, -0.5]]
    np.testing.assert_allclose(data.clients["a"].train.inputs()[:3], expected, atol=1e-6)


def test_the_scale_comes_from_training_rows_alone():
    frame = table().assign(split=["train", "train", "test"] * 150)
    data = load(frame, validation_share=0)
    older = load(frame.assign(age=frame.age + 9 * (frame.split == "test")), validation_share=0)
    assert data.spec.table == older.spec.table
    median = frame.age[frame.split == "train"].median()
    assert data.spec.table[0].centre == pytest.approx(median, abs=0.5)


@given(st.lists(st.lists(st.integers(1990, 2030), max_size=9), min_size=1).filter(any))
def test_the_sites_sums_give_the_spread_of_the_pooled_rows(sites):
    pooled = Spread.pooled([Spread.of(np.array(each, float)) for each in sites])
    rows = np.concatenate(sites)
    assert (pooled.mean, pooled.deviation) == pytest.approx((rows.mean(), rows.std()))


def test_a_column_that_one_site_lacks_is_a_gap_there(tmp_path):
    as_file_per_client(frame := table(), tmp_path)
    saved(frame[frame.client == "b"].drop(columns=["client", "age"]), tmp_path / "b.csv")
    with pytest.warns(unskew.UnskewWarning, match=r"b\.csv has no values of age"):
        data = load(tmp_path)
    assert data.spec.columns[:2] == ("age", "age is missing")
    assert not concatenate(list(data.clients["b"].splits().values())).inputs()[:, 0].any()


def test_an_identifier_is_no_feature_and_one_that_repeats_is_the_group():
    with pytest.warns(unskew.UnskewWarning, match="left out as identifiers: patient_id"):
        data = load(table().assign(patient_id=np.arange(450) // 3))
    assert not any("patient" in name for name in data.spec.columns)
    for client in data.clients.values():
        assert all(len(examples) % 3 == 0 for examples in client.splits().values())


def test_a_class_map_joins_spellings():
    frame = table()
    spelt = frame.assign(
        label=frame.label.mask((frame.client == "b") & (frame.label == "ill"), "K")
    )
    mapped = load(spelt, class_map={"k": "ill"})
    np.testing.assert_array_equal(everything(mapped), everything(load(frame)))


def test_inspect_finds_zeros_for_unknown_and_other_units():
    frame = table()
    frame.loc[frame.client == "b", "platelets"] = 0
    frame.loc[frame.client == "c", "age"] *= 12
    found = unskew.inspect(frame)["differences"]
    assert len(found) == 2
    assert found[0].startswith("age at c") and "units" in found[0]
    assert found[1].startswith("platelets at b: it is 0 in 100%")
    assert unskew.inspect(table())["differences"] == []


@pytest.mark.parametrize(
    ("change", "settings", "complaint"),
    [
        (lambda f: f, {"column": {"label": "lable"}}, "no `lable` column.*'label'"),
        (lambda f: f, {"column": {"group": "bed"}}, "no `bed` column"),
        (lambda f: f, {"ignore_column": ["ages"]}, "no column 'ages'"),
        (lambda f: f.assign(label=f.label.mask(f.index % 5 == 4)), {}, "row 6: the label is empty"),
        (lambda f: f.assign(label=f.label.mask(f.index % 5 == 0)), {}, "90 of the 450 rows lack"),
        (lambda f: f.rename(columns={"client": "Hospital"}), {}, "site=Hospital.*site=none"),
        (lambda f: f.drop(columns="client"), {"column": {"client": "ward"}}, "no `ward` column"),
        (lambda f: f.assign(age=f.age.mask(f.index == 1, np.inf)), {}, "row 3: age is infinite"),
        (lambda f: f.rename(columns={"pain": "Age"}), {}, "two `age` columns"),
        (lambda f: f[["client", "label"]], {}, "no column to learn from"),
        (lambda f: f.assign(image_id="ISIC_1"), {}, "--column path=image_id"),
        (lambda f: f[:0], {}, "no rows"),
        (lambda f: f, {"task": "regression"}, "needs a number"),
    ],
)
def test_a_fault_is_named(change, settings, complaint, tmp_path):
    with pytest.raises(unskew.InputError, match=complaint):
        load(saved(change(table()), tmp_path / "t.csv"), **settings)


@pytest.mark.parametrize("form", [as_workbook, as_parquet])
def test_a_file_that_is_cut_short_is_named(form, tmp_path):
    file = form(table(), tmp_path)
    file.write_bytes(file.read_bytes()[:-200])
    with pytest.raises(unskew.InputError, match=f"{file.name} cannot be read"):
        load(file)


@pytest.mark.parametrize("form", [as_workbook, as_parquet, as_excel_saves_csv])
def test_a_manifest_may_give_ids_under_names_of_its_own(form, tmp_path):
    from PIL import Image

    rng, ids = np.random.default_rng(0), [f"IMG_{number}" for number in range(24)]
    (folder := tmp_path / "scans" / "part 1").mkdir(parents=True)
    for name in ids:
        Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(
            folder / f"{name}.png"
        )
    frame = pd.DataFrame({"image_id": ids, "dx": ["nv", "mel"] * 12, "clinic": ["a", "b", "b"] * 8})
    frame = frame.assign(lesion_id=np.arange(24) // 2, pain="none")
    column = {"path": "image_id", "label": "dx", "client": "clinic"}
    found = unskew.inspect(file := form(frame, tmp_path), column=column)
    assert found["unused_columns"] == ["lesion_id", "pain"]
    assert found["group_like_columns"] == ["lesion_id"]

    plain = frame.assign(path=[f"scans/part 1/{name}.png" for name in ids])
    plain = plain.rename(columns={"dx": "label", "clinic": "client", "lesion_id": "group"})
    expected = load(saved(plain, tmp_path / "plain.csv"), column="group=across-clients").fingerprint
    assert load(file, column=column | {"group": "across-clients:lesion_id"}).fingerprint == expected


@pytest.mark.parametrize(
    "odd",
    ["", ",,", '"two\nlines",1,a', 'x, "1",a', "client,label,size", "x,1", "x,1,a,,", "x, 1 ,a"],
)
@pytest.mark.parametrize("place", [0, 3, 4, 7])
def test_a_long_file_reads_like_a_short_one(odd, place, tmp_path, monkeypatch):
    def read():
        return [
            (row, dict(zip(batch.header, (str(cell).strip() for cell in cells), strict=True)))
            for batch in read_batches(tmp_path / "t.csv", ["label", "client"])
            for row, *cells in zip(batch.rows, *batch.columns, strict=True)
        ]

    def outcome():
        try:
            return read()
        except unskew.InputError as error:
            return str(error)

    lines = [f'"ill, badly",{row},a' for row in range(11)]
    lines.insert(place, odd)
    (tmp_path / "t.csv").write_text("\n".join(["Ward 3", "label,size,client", *lines]))
    short = outcome()
    monkeypatch.setattr("unskew.data.sheets.batches.ROWS", 4)
    assert outcome() == short


@pytest.mark.parametrize("gap", ["NA", "?", "#N/A"])
def test_a_gap_never_becomes_a_class_and_is_named_as_a_client(gap):
    frame = table()
    with pytest.raises(unskew.InputError, match=r"row 3: the label is .*means a gap"):
        load(frame.assign(label=frame.label.mask(frame.index % 4 == 3, gap)))
    with pytest.warns(unskew.UnskewWarning, match="no label"):
        fewer = load(frame.assign(label=frame.label.mask(frame.index == 3, gap)))
    np.testing.assert_array_equal(everything(fewer), everything(load(frame.drop(index=3))))
    with pytest.warns(unskew.UnskewWarning, match=r"the site is .*counts as a name"):
        load(frame.assign(client=frame.client.replace("a", gap)))


@pytest.mark.filterwarnings("ignore::unskew.UnskewWarning")
def test_a_table_that_names_no_sites_is_one_site(tmp_path):
    frame, file = table().rename(columns={"client": "hospital"}), tmp_path / "leeds.csv"
    assert list(load(frame.drop(columns="hospital")).clients) == ["site"]
    assert list(load(saved(frame.assign(hospital="St James"), file)).clients) == ["leeds"]
    assert list(load(saved(frame, file), column={"client": "none"}).clients) == ["leeds"]


@pytest.mark.parametrize("form", [as_workbook, as_excel_saves_csv, with_index_and_other_order])
@pytest.mark.filterwarnings("ignore:Columns left out as constant")
@pytest.mark.parametrize("word", ["label", "Label", "client", "pain", "path"])
def test_a_cell_spelt_like_a_column_never_makes_its_row_a_header(form, word, tmp_path):
    frame = table(count=60).sort_values("label")
    # The second class comes last, and its rows name more roles than the header does.
    is_last = frame.label == frame.label.iloc[-1]
    frame = frame.assign(label=frame.label.mask(is_last, word), arm="group", stage="split")
    data = load(form(frame, tmp_path))
    assert word in data.classes
    np.testing.assert_array_equal(everything(data), everything(load(frame)))


@pytest.mark.parametrize(
    ("text", "label"),
    [
        ("label,size,client\nx,1,a\nclient,label,age\nb,y,2", "label"),
        ("gout,asthma,sex\nnone,none,f\ngout,asthma,m\nnone,asthma,f", "gout"),
    ],
)
def test_a_row_that_may_be_a_header_or_an_example_is_refused(text, label, tmp_path):
    (file := tmp_path / "t.csv").write_text(text)
    with pytest.raises(unskew.InputError, match="row 3 names some of the columns"):
        list(read_batches(file, [label, "client"]))


def test_a_joined_list_of_files_with_other_columns_keeps_its_header(tmp_path):
    (file := tmp_path / "t.csv").write_text("path,label,client\n1,x,a\nlabel,path,age\ny,2,2")
    batches = list(read_batches(file, ["path", "label", "client"]))
    assert [(each.header[-1], each.rows) for each in batches] == [("client", [2]), ("age", [4])]


def test_a_joined_file_with_more_roles_leaves_the_first_its_rows(tmp_path):
    (file := tmp_path / "t.csv").write_text("label,size\nx,1\nlabel,size,group\ny,2,p")
    assert [each.rows for each in read_batches(file, ["label", "group"])] == [[2], [4]]


def test_a_title_may_name_a_role(tmp_path):
    (file := tmp_path / "t.csv").write_text("Client,Leeds,\nLabel,,\npath,label,client\n1.png,x,a")
    assert [each.rows for each in read_batches(file, ["path", "label", "client"])] == [[4]]
