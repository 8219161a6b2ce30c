"""The node tests of onnx 1.24 that Pumice does not pass, by their reasons."""

_PICTURES = "bmp_rgb jpeg2k_rgb jpeg_bgr jpeg_grayscale jpeg_rgb png_rgb pnm_rgb tiff_rgb webp_rgb"

# The operator that is refused, by name, when the model is loaded.
REFUSED = {
    **{f"image_decoder_decode_{kind}": "ImageDecoder" for kind in _PICTURES.split()},
    "ai_onnx_ml_tree_ensemble_set_membership": "TreeEnsemble",
    "ai_onnx_ml_tree_ensemble_single_tree": "TreeEnsemble",
}

# They expect the numbers that NumPy's generator drew.
RANDOM = {
    *(f"bernoulli{kind}{form}" for kind in ("", "_double", "_seed") for form in ("", "_expanded")),
    *(f"training_dropout{kind}{mask}" for kind in ("", "_default") for mask in ("", "_mask")),
}

# They allow less than one rounding of their largest value, and are held to that here. The first
# spell out log(1 + tiny), and the others expect the noise of one transform where the answer is 0.
ROUNDING = {
    *(
        f"logsoftmax_small_log_probability_{dtype}_axis_{axis}_expanded{form}"
        for dtype in ("float32", "float64")
        for axis in (-1, 0, 1)
        for form in ("", "_ver18")
    ),
    "dft_inverse",
    "dft_inverse_opset19",
}

# It expects a rounding to float16 after every node. We round less often, and end two steps away.
ROUNDING_ON_GPU = {"attention_4d_causal_fp16_expanded"}

# It counts as padding what ceil_mode adds beyond the pads. PyTorch, onnxruntime and the same test
# in onnx 1.23 do not, and models were trained without. It is compared with onnxruntime here.
DISPUTED = {"averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"}

# These pass. Before 1.24 they expected other values, so there they are compared with onnxruntime.
CORRECTED = {
    "maxunpool_export_with_output_shape",
    "resize_downsample_scales_cubic_align_corners",
    "resize_downsample_scales_linear_align_corners",
}
