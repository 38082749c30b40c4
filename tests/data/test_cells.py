"""A cell with one sensible meaning gets it, and one with two is refused."""

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from patients import table

import unskew
from unskew.config.data import DataSettings
from unskew.data import load_federation

pytestmark = pytest.mark.filterwarnings("ignore::unskew.UnskewWarning")

FRAME = table(count=60)


def outcome(source, **given):
    data = load_federation(source, DataSettings(**given))
    parts = [e for client in data.clients.values() for e in client.splits().values() if len(e)]
    rows = np.concatenate([np.c_[e.inputs(), e.truth] for e in parts])
    return data.classes, data.spec.columns, rows.tolist()


def saved(frame, folder, **options):
    frame.to_csv(folder / "t.csv", index=False, **options)
    return folder / "t.csv"


def workbook(frame, folder, change):
    book = openpyxl.Workbook()
    for row in [list(frame), *frame.replace({np.nan: None}).values.tolist()]:
        book.active.append(row)
    change(book.active)
    book.save(folder / "t.xlsx")
    return folder / "t.xlsx"


@pytest.mark.parametrize(("thousands", "decimal"), [",.", ".,", " ,", " .", "'."])
@settings(max_examples=3, deadline=None)
@given(seed=st.integers(0, 99))
def test_every_way_to_group_digits_gives_the_same(tmp_path_factory, thousands, decimal, seed):
    costs = np.random.default_rng(seed).lognormal(7, 1.5, len(FRAME)).round(2)
    marks = str.maketrans({",": thousands, ".": decimal})
    written = FRAME.assign(cost=[f"{cost:,.2f}".translate(marks) for cost in costs])
    file = saved(written, tmp_path_factory.mktemp("t"), sep=";", decimal=decimal)
    assert outcome(file) == outcome(FRAME.assign(cost=costs))


def test_a_mark_with_two_meanings_is_refused_until_the_dictionary_says_which(tmp_path):
    counts = np.random.default_rng(0).integers(1000, 3000, len(FRAME))
    written = FRAME.assign(cells=[f"{count:,}".replace(",", ".") for count in counts])
    file = saved(written, tmp_path, sep=";", decimal=",")
    with pytest.raises(unskew.InputError, match=r"row 2: cells is .*decimalChar"):
        outcome(file)
    told = {"fields": [{"name": "cells", "type": "number", "decimalChar": ","}]}
    told["fields"] += [{"name": "age", "type": "number"}]
    assert outcome(file, dictionary=told) == outcome(
        FRAME[["client", "age", "label"]].assign(cells=counts)
    )


def test_a_bound_counts_as_its_limit():
    limited = FRAME.assign(age=FRAME.age.clip(50, 70))
    written = limited.age.astype(str).replace({"50.0": "<50", "70.0": "≥ 70"})
    assert outcome(FRAME.assign(age=written)) == outcome(limited)


@pytest.mark.parametrize(("usual", "other"), [(("1", "0"), ("1.0", "0.0")), (("y", "n"), "YN")])
def test_a_label_has_one_spelling(usual, other):
    ill, is_other = FRAME.label == "ill", FRAME.client == "c"
    plain = FRAME.assign(label=np.where(ill, *usual))
    assert outcome(plain.assign(label=plain.label.mask(is_other, np.where(ill, *other)))) == (
        outcome(plain)
    )


def test_a_note_with_line_breaks_is_one_cell(tmp_path):
    notes = [f"seen on day {row}, twice,\nand, later, discharged" for row in FRAME.index]
    assert outcome(saved(FRAME.assign(note=notes), tmp_path)) == outcome(FRAME)


def test_a_merged_cell_holds_for_all_its_rows(tmp_path):
    def merge(sheet):
        for first in (2, 62, 122):
            sheet.merge_cells(f"A{first}:A{first + 59}")

    assert outcome(workbook(FRAME, tmp_path, merge)) == outcome(FRAME)


def test_a_formula_without_a_value_is_refused(tmp_path):
    file = workbook(FRAME, tmp_path, lambda sheet: sheet.cell(9, 2, "=B8+1"))
    with pytest.raises(unskew.InputError, match="row 9: age is a formula without a saved value"):
        outcome(file)


def test_a_duration_is_the_same_at_any_resolution():
    waits = pd.Series(pd.to_timedelta(FRAME.age.round() ** 2, "s"))
    coarse, fine = (FRAME.assign(wait=waits.astype(f"timedelta64[{u}]")) for u in ("s", "ns"))
    assert outcome(coarse) == outcome(fine)


@pytest.mark.parametrize("form", [list, np.array, ", ".join])
def test_a_list_of_labels_is_split(form):
    frame = table("findings", count=60)
    lists = frame.assign(label=[form(each.split("|")) if each else "" for each in frame.label])
    assert outcome(lists, task="multi-label") == outcome(frame, task="multi-label")


def test_a_file_that_was_cut_in_its_last_row_is_refused(tmp_path):
    file = saved(FRAME[["label", "client", "age", "pain"]], tmp_path)
    file.write_text(file.read_text().rstrip().rpartition(",")[0])
    with pytest.raises(unskew.InputError, match="ends in the middle of row 181"):
        outcome(file)


def test_a_row_of_totals_is_refused():
    frame = FRAME.drop(columns="client")
    total = {"label": "ill", **frame[["age", "platelets"]].sum()}
    with pytest.raises(unskew.InputError, match="holds the totals"):
        outcome(pd.concat([frame, pd.DataFrame([total])], ignore_index=True))


def test_a_measurement_is_not_taken_for_thousands_of_classes():
    frame = table(count=1000).assign(label=np.random.default_rng(0).integers(90_000, size=3000))
    with pytest.raises(unskew.InputError, match="--task regression"):
        outcome(frame)


def test_a_code_for_unknown_in_a_regressions_label_is_refused():
    frame = table("stay", count=60)
    with pytest.raises(unskew.InputError, match="The label is 9999"):
        outcome(frame.assign(label=frame.label.mask(frame.index < 3, 9999)), task="regression")


@pytest.mark.parametrize("dictionary", [None, {"fields": [{"name": "grams", "type": "number"}]}])
def test_a_point_is_not_taken_for_decimals_where_no_cell_shows_that(dictionary, tmp_path):
    grams = np.random.default_rng(0).integers(700, 3000, len(FRAME))
    frame = FRAME[["client", "label"]].assign(grams=[f"{g:,}".replace(",", ".") for g in grams])
    with pytest.raises(unskew.InputError, match="decimalChar"):
        outcome(saved(frame, tmp_path, sep=";"), dictionary=dictionary)


def test_full_width_digits_are_digits():
    wide = {code: code + 0xFEE0 for code in b"0123456789."}
    assert outcome(FRAME.assign(age=FRAME.age.astype(str).str.translate(wide))) == outcome(FRAME)
