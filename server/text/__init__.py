"""Between text and token ids: templates, tokenizing, detokenizing and stop strings."""
