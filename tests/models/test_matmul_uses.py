"""The matmuls that the self-check is given, against those that a step runs."""

from nybble.gpu.cpu.device import CpuDevice
from nybble.gpu.device import Epilogue
from nybble.models.checkpoint.reader import open_weights
from nybble.models.config import read_config
from nybble.models.decoder import Decoder, LoadedModel, capacity_of
from nybble.models.matmul_uses import matmul_uses
from nybble.models.sharding import whole
from nybble.tools.dev.synthetic.decoder import write_checkpoint


def test_the_last_layer_adds_to_the_residual_even_if_its_kind_came_first(tmp_path):
    """Under --batch-invariant, no other dense layer does."""
    sizes = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "num_hidden_layers": 3}
    folder = write_checkpoint(tmp_path, model_type="qwen3_moe", mlp_only_layers=[0, 2], **sizes)
    config = read_config(folder)
    device = CpuDevice(capacity_of(config, 16, 2, 2, batch_invariant=True))
    weights = open_weights(folder, config)
    uses = matmul_uses(Decoder(device, LoadedModel(device, weights, whole(config))), weights)
    plain = {use.name: set(use.epilogues) for use in uses if not use.expert_parts}
    assert plain["down"] == {Epilogue.PARTIAL, Epilogue.RESIDUAL}
    assert plain["router"] == {Epilogue.FLOAT}
