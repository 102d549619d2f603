"""Model families. Each chooses the blocks of its layers, and names their tensors. table.py lists them."""
