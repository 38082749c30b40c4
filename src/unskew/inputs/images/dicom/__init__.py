"""DICOM files. The reader is imported on first use, so other data does not wait for pydicom."""

from unskew.inputs.images import tiff

SUFFIXES = (".dcm", ".dicom", ".ima")
_OTHER_FORMATS = (b"\xff\xd8\xff", b"\x89PNG", b"BM", b"RIFF", *tiff.SIGNATURES)


def is_dicom(name: str, head: bytes) -> bool:
    """By the mark behind the preamble. Old files have neither, and go by their suffix."""
    if head[128:132] == b"DICM":  # a preamble may make the same file a TIFF too
        return not (name.lower().endswith((".tif", ".tiff")) and head.startswith(tiff.SIGNATURES))
    return name.lower().endswith(SUFFIXES) and not head.startswith(_OTHER_FORMATS)
