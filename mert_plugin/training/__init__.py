"""What runs inside fairseq's training loop: the step, validation, saving and reporting."""
