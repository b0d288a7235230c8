"""DICOM files, through pydicom."""

from dataclasses import replace
from typing import Any, BinaryIO

import numpy as np

from equipart_data.decoding.levels import Raster, check_size
from equipart_data.errors import DataError, MissingExtraError, import_extra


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
    bits = int(header.get("BitsStored") or 16)
    padding = header.get("PixelPaddingValue")

    def rescaled(transformation: Any) -> np.ndarray:
        if values.dtype == np.uint8 and bits == 8:
            return np.atleast_3d(values)
        units = pydicom.pixels.apply_modality_lut(values, transformation).astype(np.float32)
        if isinstance(padding, int):
            units[values == padding] = np.nan
        return np.atleast_3d(units)

    earlier = Raster(
        rescaled(header),
        bits=bits,
        is_inverted=header.PhotometricInterpretation == "MONOCHROME1",
        has_unread_pages=int(header.get("NumberOfFrames") or 1) > 1,
        scale=f"dicom{bits}",
    )
    transformation = _first_frames_transformation(header)
    # Rescaled values are in the modality's units, however many bits held them.
    has_units = transformation is not None or "RescaleIntercept" in header or header.get("Modality") == "CT"
    modality = "".join(filter(str.isalnum, str(header.get("Modality") or ""))).lower()
    scale = f"dicom_{modality or 'rescaled'}" if has_units else f"dicom_{bits}bit"
    units = earlier.values if transformation is None else rescaled(transformation)
    return replace(earlier, values=units, scale=scale, in_format_1=earlier)


def _first_frames_transformation(header: Any) -> Any:
    """An enhanced file keeps its rescale in a functional group: the frame's own, or the one that all frames share."""
    for name in ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"):
        groups = header.get(name)
        if groups and (transformations := groups[0].get("PixelValueTransformationSequence")):
            return transformations[0]
    return None
