"""Between text and token ids: templates, tokenizing, stop strings, tool calls and grammars."""
