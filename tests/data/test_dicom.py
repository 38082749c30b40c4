import logging
import warnings

import imagecodecs
import numpy as np
import pytest
from PIL import Image
from pydicom import DataElement, Dataset, FileMetaDataset, dcmread, uid
from pydicom.encaps import encapsulate
from using.sites import images, probabilities, train

import unskew
from unskew.config.data import DataSettings
from unskew.data import group_numbers, load_federation, load_unlabelled
from unskew.errors import InputError, UnskewWarning
from unskew.inputs import InputSpec

pytestmark = pytest.mark.filterwarnings(
    "error::unskew.UnskewWarning", "ignore:.*(a constant answer|one or two test examples)"
)

GREY = np.arange(256, dtype=np.uint8).reshape(16, 16)
DEEP = GREY.astype(np.uint16) * 16
COLOUR = np.dstack([GREY, GREY.T, 255 - GREY])
FOUR = np.array([[0, 100], [200, 1000]], np.int16)
AS_IS = {"WindowCenter": 128, "WindowWidth": 256}
WINDOW = {"WindowCenter": 100.5, "WindowWidth": 256}
RESCALE = {"RescaleSlope": 0.5, "RescaleIntercept": -20}
HOUNSFIELD = {"RescaleSlope": 1, "RescaleIntercept": -1024}
PLAIN = [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian]
SECRET = "Zq7Secret"


def item(**tags):
    dataset = Dataset()
    dataset.update(tags)
    return dataset


def elements(**numbers):
    """For tags that may be signed or not, the type that holds the number."""
    return {key: DataElement(key, "SS" if n < 0 else "US", n) for key, n in numbers.items()}


def table(first, bits, values):
    lut = Dataset()
    lut.add_new("LUTDescriptor", "SS" if first < 0 else "US", [len(values), first, bits])
    lut.add_new("LUTData", "OW", np.asarray(values, "<u2").tobytes())
    return [lut]


def save(path, pixels=None, space="MONOCHROME2", syntax=None, packed=None, bits=None, **tags):
    """A DICOM file. `packed` holds the frames as a JPEG codec gave them."""
    dataset = item(SOPClassUID=uid.SecondaryCaptureImageStorage, SOPInstanceUID="1.2.3")
    dataset.file_meta = FileMetaDataset()
    if pixels is not None:
        dataset.set_pixel_data(pixels, space, bits or 8 * pixels.itemsize)
    for key, value in tags.items():
        dataset.add(value) if isinstance(value, DataElement) else setattr(dataset, key, value)
    if packed:
        dataset.PixelData = encapsulate(packed)
    if syntax == uid.RLELossless:
        dataset.compress(syntax)
    dataset.file_meta.TransferSyntaxUID = syntax or uid.ExplicitVRLittleEndian
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def shown(path, side=16, **spec):
    return load_unlabelled(path, InputSpec((side, side, 3), kind="images", **spec)).inputs()[0]


def four(path, **spec):
    return shown(path, 2, **spec)[..., 0].ravel().tolist()


def load(source, **settings):
    return load_federation(source, DataSettings(image_size=16, **settings))


@pytest.fixture
def scan(tmp_path):
    return tmp_path / "scan.dcm"


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ({}, [0, 26, 51, 255]),
        ({"RescaleSlope": -1, "RescaleIntercept": 0}, [255, 230, 204, 0]),
        (AS_IS, [0, 100, 200, 255]),
        (AS_IS | RESCALE, [0, 30, 80, 255]),
        (AS_IS | {"RescaleSlope": None, "RescaleIntercept": None}, [0, 100, 200, 255]),
        ({"WindowCenter": [128, 0], "WindowWidth": [256, 9]}, [0, 100, 200, 255]),
        ({"WindowCenter": 0, "WindowWidth": 0}, [0, 26, 51, 255]),
        ({"WindowCenter": 99.875, "WindowWidth": 0.5}, [0, 191, 255, 255]),
        (
            {"WindowCenter": 100, "WindowWidth": 400, "VOILUTFunction": "SIGMOID"},
            [69, 128, 186, 255],
        ),
        (AS_IS | {"space": "MONOCHROME1"}, [255, 155, 55, 0]),
        (AS_IS | {"space": "MONOCHROME1", "PresentationLUTShape": "INVERSE"}, [255, 155, 55, 0]),
        (AS_IS | {"ModalityLUTSequence": table(-10, 16, range(211))}, [10, 110, 210, 210]),
        (AS_IS | {"VOILUTSequence": table(100, 12, [819] * 100 + [4095])}, [51, 51, 255, 255]),
        ({"VOILUTSequence": table(0, 8, np.arange(1024) // 4)}, [0, 25, 50, 250]),
        (RESCALE | {"VOILUTSequence": table(-20, 8, range(256))}, [0, 50, 100, 255]),
    ],
)
def test_grey_goes_through_the_files_own_display(scan, tags, expected):
    assert four(save(scan, FOUR, **tags)) == expected


def test_a_blank_frame_is_black(scan):
    assert four(save(scan, np.full((2, 2), 700, np.uint16))) == [0] * 4


def test_the_users_window_wins_but_leaves_colour_alone(scan):
    save(scan, FOUR, VOILUTSequence=table(0, 8, [7, 7]), **AS_IS, **RESCALE)
    assert four(scan, window=(98, 256)) == [10, 60, 110, 255]
    np.testing.assert_array_equal(shown(save(scan, COLOUR, "RGB"), window=(9, 9)), COLOUR)


def test_a_frames_own_functional_group_wins_over_the_shared_one(scan):
    shared = item(
        PixelValueTransformationSequence=[item(**RESCALE)], FrameVOILUTSequence=[item(**WINDOW)]
    )
    save(
        scan,
        FOUR,
        SharedFunctionalGroupsSequence=[shared],
        PerFrameFunctionalGroupsSequence=[item(FrameVOILUTSequence=[item(**AS_IS)])],
    )
    assert four(scan) == [0, 30, 80, 255]


@pytest.mark.parametrize("syntax", PLAIN)
@pytest.mark.parametrize(
    ("pixels", "padding", "tags", "expected"),
    [
        ([-32768, 10, 30, 110], [-32768], {}, [0, 0, 51, 255]),
        ([-2000, 10, 30, 110], [-2000], RESCALE, [0, 0, 51, 255]),
        ([-2000, -1990, 10, 110], [-2000, -1990], {}, [0, 0, 0, 255]),
        ([4095, 4000, 10, 110], [4095, 4000], {"space": "MONOCHROME1"}, [0, 0, 255, 0]),
        ([0, 10, 30, 110], [0], {"space": "MONOCHROME1"}, [0, 255, 204, 0]),
        ([4095, 10, 30, 110], [4095], AS_IS, [0, 10, 30, 110]),
        ([-100, 0, 0, 400], [0], {}, [0, 51, 51, 255]),  # not outside the image's values
        ([7, 7, 7, 7], [7], {}, [0, 0, 0, 0]),
    ],
)
def test_padding_is_black_and_takes_no_contrast(scan, syntax, pixels, padding, tags, expected):
    stated = dict(zip(["PixelPaddingValue", "PixelPaddingRangeLimit"], padding, strict=False))
    stored = np.array(pixels, np.int16).reshape(2, 2)
    assert four(save(scan, stored, syntax=syntax, **tags, **elements(**stated))) == expected


def test_padding_of_signed_pixels_may_be_written_unsigned(scan):
    stored = np.array([[-2000, 10], [30, 110]], np.int16)
    assert four(save(scan, stored, **elements(PixelPaddingValue=2**16 - 2000))) == [0, 0, 51, 255]


@pytest.mark.parametrize("padding", [-1e30, np.nan])
def test_float_pixels_have_a_padding_value_of_their_own(scan, padding):
    file = dcmread(save(scan, FOUR, BitsAllocated=32, FloatPixelPaddingValue=padding))
    del file.PixelData, file.BitsStored, file.HighBit, file.PixelRepresentation
    file.FloatPixelData = np.array([padding, 1, 1.25, 2], "<f4").tobytes()
    file.save_as(scan)
    assert four(scan) == [0, 0, 64, 255]


@pytest.mark.parametrize("syntax", PLAIN)
@pytest.mark.parametrize(
    ("stored", "start", "tags"),
    [
        (FOUR - 50, -50, {}),
        (FOUR.astype(np.uint16) + 974, -50, HOUNSFIELD),
        (FOUR.astype(np.uint16) + 974, 2**16 - 50, HOUNSFIELD),
        (FOUR.astype(np.uint16) + 40_000, 40_000, {}),
        (FOUR.astype(np.uint16) + 41_024, 40_000, HOUNSFIELD),
        (FOUR, 40_000, {"ModalityLUTSequence": table(0, 16, range(40_000, 41_001))}),
    ],
)
def test_a_voi_table_starts_where_its_input_says(scan, syntax, stored, start, tags):
    save(scan, stored, syntax=syntax, VOILUTSequence=table(start, 8, range(256)), **tags)
    assert four(scan) == [0, 100, 200, 255]


def test_a_frame_beyond_a_signed_table_gets_its_nearest_entry(scan):
    air, voi = np.zeros((2, 2), np.uint16), table(-50, 8, range(256))
    save(scan, air + 2000, syntax=uid.ImplicitVRLittleEndian, VOILUTSequence=voi, **HOUNSFIELD)
    assert four(scan) == [255] * 4
    save(scan, air, syntax=uid.ImplicitVRLittleEndian, VOILUTSequence=voi, **HOUNSFIELD)
    assert four(scan) == [0] * 4


@pytest.mark.parametrize("count", [3, None])
@pytest.mark.parametrize("syntax", [*PLAIN, uid.RLELossless, uid.JPEGLSLossless])
def test_several_frames_are_refused_even_if_the_header_hides_them(scan, syntax, count):
    packed = [imagecodecs.jpegls_encode(GREY)] * 3 if syntax == uid.JPEGLSLossless else None
    file = dcmread(save(scan, np.stack([GREY] * 3), syntax=syntax, packed=packed))
    file.NumberOfFrames = count
    file.save_as(scan)
    with pytest.raises(InputError, match=r"scan\.dcm holds 3 frames.*files of their own"):
        shown(scan)


def test_one_frame_in_several_fragments_is_read(scan):
    file = dcmread(save(scan, GREY, syntax=uid.JPEGLSLossless, packed=[b"none"]))
    file.PixelData = encapsulate([imagecodecs.jpegls_encode(GREY)], fragments_per_frame=3)
    file.save_as(scan)
    np.testing.assert_array_equal(shown(scan)[..., 0], GREY)


@pytest.mark.parametrize("factor", [1, 257])
def test_a_palette_is_looked_up(scan, factor):
    tags = {}
    for name, entries in zip(("Red", "Green", "Blue"), COLOUR.reshape(-1, 3).T, strict=True):
        tags[f"{name}PaletteColorLookupTableDescriptor"] = [256, 0, 16]
        tags[f"{name}PaletteColorLookupTableData"] = (entries.astype("<u2") * factor).tobytes()
    np.testing.assert_array_equal(shown(save(scan, GREY, "PALETTE COLOR", **tags)), COLOUR)


@pytest.mark.parametrize("is_jpeg", [False, True])
def test_ybr_is_converted_once(scan, is_jpeg):
    red = np.full((16, 16, 3), (76, 85, 255), np.uint8)
    frame = imagecodecs.jpeg8_encode(red, 100, colorspace="YCbCr", outcolorspace="YCbCr")
    jpeg = {"syntax": uid.JPEGBaseline8Bit, "packed": [frame]} if is_jpeg else {}
    assert (shown(save(scan, red, "YBR_FULL", **jpeg)) == (254, 0, 0)).all()


def lossless_jpeg(pixels):
    spaces = {"colorspace": "RGB", "outcolorspace": "RGB"} if pixels.ndim == 3 else {}
    return imagecodecs.jpeg8_encode(pixels, lossless=True, **spaces)


@pytest.mark.parametrize(
    ("syntax", "pack"),
    [
        (uid.ImplicitVRLittleEndian, None),
        (uid.DeflatedExplicitVRLittleEndian, None),
        (uid.RLELossless, None),
        (uid.JPEGLosslessSV1, lossless_jpeg),
        (uid.JPEGLSLossless, imagecodecs.jpegls_encode),
        (uid.JPEG2000Lossless, lambda x: imagecodecs.jpeg2k_encode(x, codecformat="j2k")),
        (uid.HTJ2KLossless, lambda x: imagecodecs.htj2k_encode(x, reversible=True)),
    ],
)
def test_lossless_compressions_give_the_same_picture(scan, syntax, pack):
    save(scan, DEEP, syntax=syntax, packed=pack and [pack(DEEP)])
    np.testing.assert_array_equal(shown(scan)[..., 0], GREY)
    save(scan, COLOUR, "RGB", syntax, pack and [pack(COLOUR)])
    np.testing.assert_array_equal(shown(scan), COLOUR)


@pytest.mark.parametrize(
    ("syntax", "pack"),
    [(uid.JPEGLosslessSV1, lossless_jpeg), (uid.JPEGLSLossless, imagecodecs.jpegls_encode)],
)
def test_negative_values_survive_unsigned_codecs(scan, syntax, pack):
    signed = DEEP.astype(np.int16) - 2048
    save(scan, signed, syntax=syntax, packed=[pack(signed.view(np.uint16) & 0xFFF)], bits=12)
    np.testing.assert_array_equal(shown(scan)[..., 0], GREY)


@pytest.mark.parametrize("is_plain", [False, True])
def test_files_are_found_whatever_they_are_called(root, is_plain):
    names = ["1.2.840.113619.2.55", "IM0001", "a.DCM", "b.png", "bare.ima", "picture.dcm"]
    for name in names[:4]:
        save(root / name, DEEP)
    bare = item(SOPClassUID=uid.CTImageStorage)
    bare.set_pixel_data(DEEP, "MONOCHROME2", 16)
    del bare.file_meta
    bare.save_as(root / "bare.ima", implicit_vr=True)
    Image.fromarray(GREY).save(root / "picture.dcm", "PNG")
    examples = load_unlabelled(root, InputSpec((16, 16, 3), kind="images", plain_reading=is_plain))
    assert list(examples.names) == [str(root / name) for name in names]
    assert (examples.inputs() == GREY[..., None]).all()


def test_a_file_cut_anywhere_is_refused_by_name(root):
    frame = imagecodecs.jpeg8_encode(GREY)
    for packed in ({}, {"syntax": uid.JPEGBaseline8Bit, "packed": [frame]}):
        content = save(root / "scan.dcm", GREY, **packed).read_bytes()
        for end in range(0, len(content) - 8, 7):
            (root / "scan.dcm").write_bytes(content[:end])
            with pytest.raises(InputError, match=r"scan\.dcm is a damaged or incomplete DICOM"):
                shown(root)


@pytest.mark.parametrize(
    ("tags", "message"),
    [
        ({"Rows": 9000, "Columns": 9000}, "has more than 80,000,000 pixels"),
        ({"NumberOfFrames": 2}, "is a damaged"),
        ({"PhotometricInterpretation": "HSV"}, "is a DICOM file with a colour space"),
        ({"syntax": uid.MPEG2MPML, "packed": [b"film"]}, "is a DICOM file with a compression"),
        *(
            ({"syntax": uid.JPEGBaseline8Bit, "packed": [frame]}, "is a damaged")
            for frame in (
                imagecodecs.jpeg8_encode(GREY)[:-20],
                imagecodecs.jpeg8_encode(GREY.reshape(8, 32)),
                imagecodecs.jpeg8_encode(np.tile(GREY, (9, 9))),
            )
        ),
    ],
)
def test_what_cannot_be_shown_is_refused_by_name(scan, tags, message):
    with pytest.raises(InputError, match=rf"scan\.dcm {message}"):
        shown(save(scan, GREY, **tags))


def write_client(folder, patient, count=24, seed=0, place="{label}/{row:02}", **tags):
    """Images that all differ. `patient` gives the ID for a row."""
    x, y = images(count, seed)
    return [
        save(
            folder / place.format(label=y[row], row=row),
            x[row, ..., 0],
            PatientID=patient(row),
            **AS_IS | tags,
        )
        for row in range(count)
    ]


def groups_in(client):
    """The number of groups in each split."""
    return [len(set(group_numbers(examples))) for examples in client.splits().values()]


def test_files_without_pixels_are_named_and_the_index_is_not(root):
    write_client(root / "a", "P{}".format)
    save(root / "a/DICOMDIR", SOPClassUID=uid.MediaStorageDirectoryStorage)
    assert sum(map(len, load(root).clients["a"].splits().values())) == 24
    report = save(root / "a/benign/SR1", SOPClassUID=uid.BasicTextSRStorage)
    save(root / "a/state.dcm", SOPClassUID=uid.GrayscaleSoftcopyPresentationStateStorage)
    with pytest.warns(UnskewWarning, match=r"2 DICOM files without pixels.*state\.dcm, .*SR1\."):
        assert sum(map(len, load(root).clients["a"].splits().values())) == 24
    with pytest.raises(InputError, match="SR1 is a DICOM file without pixels"):
        shown(report)


def test_neither_training_nor_prediction_chooses_a_frame(root, tmp_path):
    for seed, client in enumerate("ab"):
        write_client(root / client, f"{client}{{}}".format, seed=seed)
    run = train(root, tmp_path / "run", method="fedavg", image_size=16)
    loop = save(root / "a/benign/loop", np.stack([DEEP, DEEP.T]), PatientID="a")
    with pytest.raises(InputError, match="loop holds 2 frames"):
        list(unskew.predict(run, loop))
    for _ in range(2):  # the second time from the cache
        with pytest.raises(InputError, match="loop holds 2 frames"):
            train(root, tmp_path / "again", method="fedavg", image_size=16)


def test_another_window_is_not_served_from_the_cache(root):
    write_client(root / "a", "P{}".format)
    own, wider = (load(root, window=w).clients["a"].train.inputs() for w in (None, (256, 512)))
    np.testing.assert_array_equal(wider, (own * (255 / 511)).round())


def test_a_patient_stays_in_one_split_even_across_clients(root):
    for seed, client in enumerate("ab"):
        write_client(root / client, lambda row: f"P{row // 4}", 48, seed)
    with pytest.warns(unskew.UnskewWarning, match="each such ID counts as one patient"):
        federation = load(root)
    found = {
        (int(name[-2:]) // 4, split)
        for client in federation.clients.values()
        for split, examples in client.splits().items()
        for name in examples.names
    }
    assert (len(found), len({split for _, split in found})) == (12, 3)


@pytest.mark.parametrize("patient", ["", "Anonymized", "000"])
def test_an_id_that_tells_nothing_makes_no_group(root, patient):
    write_client(root / "a", lambda _: patient)
    with pytest.warns(UnskewWarning, match="24 DICOM"):
        assert sum(groups_in(load(root).clients["a"])) == 24


def test_one_id_for_all_is_asked_about(root):
    write_client(root / "a", lambda _: "P1")
    with pytest.raises(InputError, match=r"all have one patient ID.*group=none"):
        load(root)
    assert sum(groups_in(load(root, column="group=none").clients["a"])) == 24


@pytest.mark.parametrize("patient", ["", "Anonymized", "P1"])
def test_a_study_stands_in_for_an_id_that_tells_nothing(root, patient):
    for row, (x, label) in enumerate(zip(*images(24, 0), strict=True)):
        tags = {"PatientID": patient, "StudyInstanceUID": f"1.2.{row // 4}"}
        save(root / "a" / label / str(row), x[..., 0], **tags)
    with pytest.warns(UnskewWarning, match="only their study"):
        assert sum(groups_in(load(root).clients["a"])) == 6


@pytest.mark.parametrize(("cell", "count"), [("", 6), ("g{half}", 12), ("NA", 24)])
def test_a_manifests_group_wins(root, cell, count):
    paths = write_client(root, lambda row: f"P{row // 4}")
    rows = [f"{p},{p.parent.name},a,{cell.format(half=i // 2)}" for i, p in enumerate(paths)]
    (root / "list.csv").write_text("\n".join(["path,label,client,group", *rows]))
    assert sum(groups_in(load(root / "list.csv").clients["a"])) == count


def test_splits_that_separate_a_patient_are_refused(root):
    write_client(root / "a/train", "P{}".format)
    write_client(root / "a/test", lambda row: f"P{row + 23}", 4, seed=1)
    with pytest.raises(InputError, match=r"a/train/malignant/23 .*benign/00"):
        load(root)
    assert len(load(root, column="group=none").clients["a"].test) == 4


def test_no_header_text_gets_out(root, tmp_path, cache, caplog):
    with warnings.catch_warnings(action="ignore"):  # the values are invalid on purpose
        tags = {"PatientName": SECRET, "SpecificCharacterSet": SECRET, "VOILUTFunction": SECRET}
        for seed, client in enumerate("ab"):
            write_client(root / client, lambda row: f"{SECRET * 9}{row // 2}", seed=seed, **tags)
        save(root / "a/benign/space", GREY, PhotometricInterpretation=SECRET)
        broken = save(root / "a/benign/slope", GREY, RescaleSlope="123456789")
        broken.write_bytes(broken.read_bytes().replace(b"123456789", SECRET.encode()))
    caplog.clear()
    with warnings.catch_warnings(record=True, action="always") as caught:
        with pytest.raises(InputError, match="slope is a damaged") as refusal:
            load(root)
        run = train(root, tmp_path / "run", skip_unreadable=True, image_size=16)
        page = unskew.inspect(root)
    assert refusal.value.__context__ is None
    assert SECRET not in f"{refusal.value} {[w.message for w in caught]} {caplog.text} {page}"
    for file in filter(lambda path: path.is_file(), [*run.path.rglob("*"), *cache.rglob("*")]):
        assert SECRET.lower().encode() not in file.read_bytes().lower()
    assert logging.getLogger("pydicom").level == logging.WARNING


@pytest.mark.parametrize("settled_by", ["folders", "split", "group"])
def test_a_run_equals_one_from_the_same_pictures_as_png(tmp_path, settled_by):
    warnings.filterwarnings("ignore", ".*cannot be told from a constant answer")
    runs = []
    for suffix in ("dcm", "png"):
        source, rows = tmp_path / suffix, [f"path,label,client,{settled_by}"]
        for seed, client in enumerate("ab"):
            for row, (x, label) in enumerate(zip(*images(24, seed), strict=True)):
                split, patient = ("train", "val", "train", "test")[row // 6], f"{client}{row // 3}"
                path = source / client / split / label / f"{row:02}.{suffix}"
                stored = (255 - x[..., 0].astype(np.int16)) * 2 + 40
                save(path, stored, "MONOCHROME1", PatientID=patient, **AS_IS, **RESCALE)
                if suffix == "png":
                    Image.fromarray(x[..., 0]).save(path)
                rows.append(
                    f"{path},{label},{client},{patient if settled_by == 'group' else split}"
                )
        if settled_by != "folders":
            (source := tmp_path / f"{suffix}.csv").write_text("\n".join(rows))
        run = train(source, tmp_path / f"run-{suffix}", image_size=16)
        predicted = probabilities(unskew.predict(run, tmp_path / suffix))
        weights = (run.path / "shared.safetensors").read_bytes()
        runs.append((weights, predicted.tolist()))
    assert runs[0] == runs[1]
