"""Functions of images, on lazy arrays.

`layout` names an image's axes: "HWC", "CHW", or "HW" for grey ones. Any axes before those are the
batch, and a matrix is always one grey image. Sizes are (height, width).
"""

from pumice.image.boxes import box_iou, nms, nms_padded
from pumice.image.color import convert_color
from pumice.image.denoising import bilateral_filter, median_blur
from pumice.image.filters import box_blur, filter2d, gaussian_blur, laplacian, sobel
from pumice.image.framing import center_crop, crop, flip, letterbox, pad, unletterbox
from pumice.image.morphological import dilate, erode, morphology, structuring_element
from pumice.image.normalization import convert_dtype, normalize
from pumice.image.resizing import resize, upsample
from pumice.image.sampling import remap
from pumice.image.thresholds import adaptive_threshold, otsu_level, threshold
from pumice.image.warping import rotate, warp_affine, warp_perspective

__all__ = [
    "adaptive_threshold",
    "bilateral_filter",
    "box_blur",
    "box_iou",
    "center_crop",
    "convert_color",
    "convert_dtype",
    "crop",
    "dilate",
    "erode",
    "filter2d",
    "flip",
    "gaussian_blur",
    "laplacian",
    "letterbox",
    "median_blur",
    "morphology",
    "nms",
    "nms_padded",
    "normalize",
    "otsu_level",
    "pad",
    "remap",
    "resize",
    "rotate",
    "sobel",
    "structuring_element",
    "threshold",
    "unletterbox",
    "upsample",
    "warp_affine",
    "warp_perspective",
]
