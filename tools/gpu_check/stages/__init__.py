"""One module for each stage of the GPU check."""
