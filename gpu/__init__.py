"""The operations that the decoder is written in, and the devices that run them."""
