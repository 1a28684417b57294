"""Whether a scan's values are Hounsfield units."""

import numpy as np

from unet_star.files.scans.volume import ScanVolume

_NOT_CT = {"MR", "PT", "NM", "US", "RTDOSE", "MG", "OPT"}  # DICOM modalities; OT and SC may hold anything
_AIR_TO_FAT = (-1100, -50)  # HU; what lies below is padding
_DENSE_BONE = 2000  # HU
_MOST_SAMPLED = 10**6


def is_hounsfield_scan(scan: ScanVolume) -> bool:
    """Whether a scan's values are Hounsfield units: by the DICOM header where that says so either way, and else by the
    values."""
    if scan.dicom and scan.dicom.modality in _NOT_CT:
        return False
    return bool(scan.dicom and scan.dicom.states_hounsfield) or looks_like_hounsfield(scan.voxels)


def looks_like_hounsfield(voxels: np.ndarray) -> bool:
    """Whether values look like a CT's in HU: some are air, lung or fat, and at most a twentieth are denser than bone.

    Grey levels, z-scores and MR magnitudes fail this. Signed values of another kind, with a CT's range, pass.
    """
    sample = voxels.flat[:: voxels.size // _MOST_SAMPLED | 1]
    has_air_or_fat = ((sample >= _AIR_TO_FAT[0]) & (sample <= _AIR_TO_FAT[1])).any()
    return bool(has_air_or_fat and np.mean(sample > _DENSE_BONE) <= 0.05)
