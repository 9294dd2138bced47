"""What all other packages build on: errors, files, stores, output folders and processes."""
