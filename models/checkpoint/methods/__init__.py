"""Each `quant_method`'s settings, read into the scheme of every matrix."""
