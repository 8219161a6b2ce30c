"""The node tests that Pumice does not pass as they stand, each with its reason."""

REFUSED = {}
RANDOM = set()
UNSETTLED = {
    "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
    "resize_downsample_scales_cubic_align_corners",
    "resize_downsample_scales_linear_align_corners",
}
