"""LoRA adapters as users give them: to `pipeline`, `chat`, `eval` and `plan`, by flag or as MODEL."""

import json
import resource
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from nybble import GenerationConfig, NybbleError, PytorchEngineConfig, pipeline
from nybble.server.adapters import resolve_served
from nybble.server.engine.ipc.messages import OWN_ADAPTER, EngineOptions
from nybble.server.engine.startup.adapters import check_adapters
from nybble.server.text.templates.choice import TemplateChoice
from nybble.server.text.templates.of_adapters import with_adapters_template
from nybble.tools.cli import nybble
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from nybble.tools.replicas.deployment_config import DeploymentConfig
from nybble.tools.replicas.replica_spec import ReplicaSpec
from support.adapters import CONFIG, WEIGHTS, logprobs, write_adapter

TEXT = "XQZJ#KXW%QVZ"  # which has no merges
IDS = list(TEXT.encode())
NUMPY = ["--device", "cpu", "--dtype", "float32"]


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    """base, the adapters a and b, and `both`, which is the base with a beside it."""
    monkeypatch.chdir(tmp_path)
    base = write_checkpoint(tmp_path / "base", num_hidden_layers=1, group_size=None)
    for seed, name in enumerate("ab"):
        write_adapter(tmp_path / name, base, seed=seed, size=1.0, base_model_name_or_path="base")
    shutil.copytree("a", shutil.copytree("base", "both"), dirs_exist_ok=True)


def cross_entropy(adapter):
    wanted = logprobs(Path("base"), adapter and Path(adapter), IDS)
    return pytest.approx(-wanted[range(len(IDS) - 1), IDS[1:]].mean(), abs=1e-4)


def edit(name, **settings):
    (path := Path(name, CONFIG)).write_text(json.dumps(json.loads(path.read_text()) | settings))


def test_a_pipeline_of_an_adapter_alone_with_its_template_and_one_more():
    Path("a/chat_template.jinja").write_text("{% for each in messages %}{{ each.content }}!{% endfor %}")
    greedy = GenerationConfig(max_new_tokens=1, logprobs=1)
    with pipeline("a", PytorchEngineConfig(adapters={"b": Path("b")}), device="cpu", dtype="float32") as pipe:
        for name, folder in ((None, "a"), ("b", "b")):
            assert pipe.get_ppl(IDS, adapter_name=name) == [cross_entropy(folder)]
            wanted = logprobs(Path("base"), Path(folder), [*IDS, ord("!"), 0])[len(IDS)]
            for reply in (
                pipe(TEXT, greedy, adapter_name=name),
                pipe.chat(TEXT, gen_config=greedy, adapter_name=name).response,
            ):
                assert reply.logprobs == [{wanted.argmax(): pytest.approx(wanted.max(), abs=1e-4)}]
        with pytest.raises(NybbleError, match=r"no model 'c'.* the adapters 'b'"):
            pipe(TEXT, adapter_name="c")


@pytest.mark.parametrize(
    ("words", "adapter"), [("both", "a"), ("base --adapters b", "b"), ("both --adapters x=b", "b")]
)
def test_eval_scores_the_adapted_model(words, adapter):
    Path("text").write_text(TEXT)
    flags = [*words.split(), "--reference", "a", "--text", "text", "--window-tokens", str(len(IDS)), "--json"]
    result = json.loads(CliRunner().invoke(nybble, ["eval", *flags, *NUMPY]).stdout)
    assert np.log(result["perplexity"]) == cross_entropy(adapter)
    assert np.log(result["reference_perplexity"]) == cross_entropy("a")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"base_model_name_or_path": None}, "names no base model. Give its base as MODEL"),
        (
            {"base_model_name_or_path": "/gone/base"},
            "cannot be served: there is no folder .* Give its base as MODEL",
        ),
        ({"base_model_name_or_path": "both"}, "holds an adapter too"),
        ({"use_dora": True}, "use_dora"),
    ],
)
def test_an_adapter_alone_that_cannot_be_served(settings, words):
    edit("a", **settings)
    with pytest.raises(NybbleError, match=words):
        resolve_served(EngineOptions(folder="a"))


def test_a_base_in_a_format_that_is_not_read_is_refused_with_the_way_round():
    settings = json.loads((path := Path("base/config.json")).read_text())
    path.write_text(json.dumps(settings | {"quantization_config": {"quant_method": "bitsandbytes"}}))
    with pytest.raises(NybbleError, match=r"bitsandbytes.* Give its base as MODEL, with --adapters NAME=a"):
        resolve_served(EngineOptions(folder="a"))


def test_an_adapter_alone_is_not_quantized():
    assert "holds an adapter" in CliRunner().invoke(nybble, ["quantize", "a", "--work-dir", "out"]).stderr


def test_more_adapters_than_the_usual_limit_on_open_files():
    limits, used = resource.getrlimit(resource.RLIMIT_NOFILE), len(list(Path("/dev/fd").iterdir()))
    resource.setrlimit(resource.RLIMIT_NOFILE, (used + 10, limits[1]))
    try:
        check_adapters(EngineOptions(folder="base", adapters=dict.fromkeys(map(str, range(20)), "a")))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_config_with_no_weights_beside_an_adapter_is_not_its_base(tmp_path):
    shutil.copy("base/config.json", "a")
    found = resolve_served(EngineOptions(folder="a"))
    assert (found.folder, found.adapters) == (str(tmp_path / "base"), {OWN_ADAPTER: str(tmp_path / "a")})


def test_an_adapter_for_another_base_is_refused_by_name_before_a_device_is_opened(monkeypatch):
    write_checkpoint(Path("wider"), num_hidden_layers=1, intermediate_size=512)
    monkeypatch.setattr("nybble.server.engine.startup.start.open_backend", None)
    Path("text").write_text(TEXT)
    result = CliRunner().invoke(
        nybble, ["eval", "wider", "--adapters", "sql=a", "--text", "text", "--window-tokens", "8"]
    )
    assert result.exit_code == 1 and "the adapter 'sql'" in result.stderr and "another base" in result.stderr


def test_another_adapters_template_is_not_served_and_a_warning_says_so(caplog):
    Path("b/chat_template.jinja").write_text("other")
    shutil.copy("base/tokenizer_config.json", "a")
    others = {name: Path(name) for name in "ab"}
    assert with_adapters_template(TemplateChoice(), Path("base"), None, others) == TemplateChoice()
    assert "the adapter 'b' comes with another chat template" in caplog.text


def test_replicas_are_given_folders_that_each_node_checks(tmp_path):
    serve = replica_parameters("a", "--adapters", "x=b")
    assert serve["model"] == str(tmp_path / "base")
    assert serve["adapters"] == {OWN_ADAPTER: str(tmp_path / "a"), "x": str(tmp_path / "b")}
    (spec := ReplicaSpec.of(serve)).check_here()
    shutil.copy(Path("a", WEIGHTS), "b")
    with pytest.raises(NybbleError, match=f"differs from the original, first in {WEIGHTS}"):
        spec.check_here()


def replica_parameters(*words):
    given = nybble.get_command(None, "replicas").make_context("replicas", list(words)).params
    return DeploymentConfig.of(**given).serve


def test_replicas_refuse_an_adapter_for_another_base_before_ray_starts():
    write_checkpoint(Path("wider"), num_hidden_layers=1, intermediate_size=512)
    with pytest.raises(NybbleError, match=r"the adapter 'x'.* another base"):
        replica_parameters("wider", "--adapters", "x=a")


def test_a_replica_of_an_adapter_does_not_answer_to_its_bases_name(monkeypatch):
    def run_front(launch, *_):
        raise SystemExit({*launch.names, *launch.unlisted_names})

    monkeypatch.setattr("nybble.tools.serve.run_front", run_front)
    monkeypatch.setattr("nybble.tools.serve.start_log", lambda _: None)
    with pytest.raises(SystemExit) as ended:
        nybble.get_command(None, "serve").callback(**replica_parameters("a", "--port", "0"))
    assert ended.value.code == {"a"}


def test_chat_takes_the_first_adapter_unless_another_is_named(monkeypatch):
    asked = []

    @contextmanager
    def local(options, settings, adapter):
        yield asked.append(adapter)

    monkeypatch.setattr("nybble.tools.chat._local", local)
    for more, status in (([], 0), (["--model-name", "y"], 0), (["--model-name", "z"], 1)):
        assert (
            CliRunner().invoke(nybble, ["chat", "base", "--adapters", "x=a", "y=b", *more]).exit_code
            == status
        )
    assert asked == ["x", "y"]
