"""DICOM files, through pydicom."""

from typing import BinaryIO

import numpy as np

from equipart_data.errors import DataError, MissingExtraError, import_extra
from equipart_data.loading.raster import Raster, check_size


def read_dicom(file: BinaryIO, max_pixels: int) -> Raster:
    """The first frame, in the modality's units. The file's display window is ignored: a source has one range."""
    pydicom = import_extra("pydicom", needed_for="DICOM", packages="pydicom")
    file.seek(0)
    header = pydicom.dcmread(file, stop_before_pixels=True)
    if "Rows" not in header:
        raise DataError("a DICOM file without an image")
    check_size(header.Columns, header.Rows, max_pixels)
    file.seek(0)
    try:
        is_deflated = header.file_meta.TransferSyntaxUID.is_deflated  # Such a file cannot be read frame by frame.
        values = pydicom.pixels.pixel_array(pydicom.dcmread(file) if is_deflated else file, index=0)
    except RuntimeError as error:
        if "missing dependencies" not in str(error) and "Pillow does not support" not in str(error):
            raise
        raise MissingExtraError("this DICOM's compression", "'pylibjpeg[all]'") from None

    if header.PhotometricInterpretation == "PALETTE COLOR":
        return Raster(pydicom.pixels.apply_color_lut(values, header))
    padding = header.get("PixelPaddingValue")
    is_padding = values == padding if isinstance(padding, int) else None
    bits = int(header.get("BitsStored") or 16)
    if values.dtype != np.uint8 or bits < 8:
        values = pydicom.pixels.apply_modality_lut(values, header).astype(np.float32)
        if is_padding is not None:
            values[is_padding] = np.nan
    return Raster(
        np.atleast_3d(values),
        bits=bits,
        is_inverted=header.PhotometricInterpretation == "MONOCHROME1",
        is_dicom=True,
        has_unread_pages=int(header.get("NumberOfFrames") or 1) > 1,
    )
