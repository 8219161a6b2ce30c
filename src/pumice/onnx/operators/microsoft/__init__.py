"""The operators of the domain com.microsoft, which onnxruntime's tools leave in models."""
