"""`mert export`: a Hugging Face folder, its model card and an ONNX graph."""
