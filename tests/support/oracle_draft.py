"""A checkpoint's draft layer in float64, from the equations of DeepSeek-V3's paper. Nothing is nybble's."""

from pathlib import Path

import numpy as np

from support import oracle


def draft_logprobs(folder, ids, drafts=()):
    """[len(ids) - 1 + len(drafts)][vocab]: row t is the guess at token t + 2 of `ids` and then `drafts`.

    The model has run all but the last of `ids`. So row len(ids) - 2 gives the first draft, and each later row
    is a pass that reads the draft before it.
    """
    model = DraftLayer(Path(folder), len(ids) + len(drafts), 0, False)
    tokens = [*ids, *drafts]
    hidden = model.over(len(ids) - 1).hidden(model.embed(ids[:-1]))
    out = model.draft(tokens[1 : len(ids)], hidden)
    for _ in drafts:
        hidden = np.vstack([hidden, out[-1]])
        out = model.draft(tokens[1 : len(hidden) + 1], hidden)
    return model.head(out)


class DraftLayer(oracle.Model):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.turns = self.turn

    def over(self, positions):
        self.turn = self.turns[:positions]
        return self

    def embed(self, tokens):
        return oracle.matrix(self.tensors, "model.embed_tokens", self.config.get("quantization_config"))[
            list(tokens)
        ]

    def draft(self, following, hidden):
        """The layer's hidden state at each position, from the token that follows and the state before."""
        if self.hybrid:
            layer, parts = "mtp.layers.0", ("fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
            join, of_token, of_hidden, last = (f"mtp.{part}" for part in parts)
        else:
            layer = f"model.layers.{self.config['num_hidden_layers']}"
            parts = ("eh_proj", "enorm", "hnorm", "shared_head.norm")
            join, of_token, of_hidden, last = (f"{layer}.{part}" for part in parts)
        x = np.hstack([self.norm(self.embed(following), of_token), self.norm(hidden, of_hidden)])
        return self.norm(self.over(len(x)).layer(self.linear(x, join), layer, 0), last)
