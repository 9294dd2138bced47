"""Signal processing: tensors in, tensors out."""
