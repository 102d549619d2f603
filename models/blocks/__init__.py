"""The blocks that a layer is a sequence of. block.py says what each must provide."""
