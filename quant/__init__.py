"""The algorithms of quantization. They are handed token ids, and run the serving decoder."""
