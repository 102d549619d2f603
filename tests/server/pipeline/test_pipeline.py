"""`nybble.pipeline` on a tiny model, against the float64 oracle."""

import asyncio
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tokenizers

from nybble import (
    ChatTemplateConfig,
    GenerationConfig,
    NybbleError,
    PytorchEngineConfig,
    Response,
    TurbomindEngineConfig,
    pipeline,
)
from nybble.server.api.openai.formats import choice_format
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from support import oracle
from support.ranks import is_alive

SHORT = GenerationConfig(max_new_tokens=6, ignore_eos=True)
ENDLESS = GenerationConfig(max_new_tokens=10**6, ignore_eos=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("awq"), group_size=64)


@pytest.fixture(scope="module")
def pipe(folder):
    config = TurbomindEngineConfig(model_format="awq", session_len=256, cache_max_entry_count=16)
    with pipeline(folder, backend_config=config, device="cpu", dtype="float32") as pipe:
        yield pipe


def ids_of(folder, text):
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).compile().encode(text).ids


def chat_text(*texts):
    turns = (
        f"<|im_start|>{('user', 'assistant')[n % 2]}\n{text}<|im_end|>\n" for n, text in enumerate(texts)
    )
    return "".join(turns) + "<|im_start|>assistant\n"


def assert_greedy(folder, text, response):
    prompt = ids_of(folder, text)
    rows = oracle.logprobs(folder, prompt + response.token_ids)[len(prompt) - 1 : -1]
    assert response.token_ids == rows.argmax(1).tolist()
    assert (response.input_token_len, response.generate_token_len) == (len(prompt), 6)
    return rows


def test_every_form_of_prompt(pipe, folder):
    messages = [{"role": "user", "content": "two"}]
    one, two = pipe(["one", messages], SHORT)
    assert_greedy(folder, chat_text("one"), one)
    assert_greedy(folder, chat_text("two"), two)
    assert (one.index, two.index, one.finish_reason, one.logprobs) == (0, 1, "length", None)
    assert pipe("one", gen_config=SHORT) == one
    assert pipe.infer(messages, SHORT).text == two.text
    assert [each.text for each in pipe.batch_infer(np.array(["one", "two"]), SHORT)] == [one.text, two.text]
    assert pipe([]) == []

    raw = pipe("one", GenerationConfig(max_new_tokens=6, ignore_eos=True, logprobs=2), do_preprocess=False)
    for row, top in zip(assert_greedy(folder, "one", raw), raw.logprobs, strict=True):
        assert top == pytest.approx({token: row[token] for token in np.argsort(-row)[:2]}, abs=2e-5)


def test_streams_join_to_the_answers(pipe):
    prompts, joined = ["one", "two", "three"], [Response(), Response(), Response()]
    for piece in pipe.stream_infer(prompts, SHORT):
        joined[piece.index].extend(piece)
    wholes = sorted(pipe.stream_infer(prompts, SHORT, stream_response=False), key=lambda each: each.index)
    assert joined == wholes == pipe(prompts, SHORT)


def test_chat_keeps_the_history(pipe, folder):
    session = pipe.chat("one " * 20, gen_config=SHORT)
    first = session.response.text
    streamed = "".join(piece.text for piece in pipe.chat("two", session, SHORT, stream_response=True))
    assert session.history == [("one " * 20, first), ("two", streamed)]
    assert_greedy(folder, chat_text("one " * 20, first, "two"), session.response)
    assert session.response.cached_tokens == 64


def test_ppl(pipe, folder):
    lists = [np.random.default_rng(0).integers(0, 320, 70), ids_of(folder, "some text")]
    wanted = [-oracle.logprobs(folder, ids)[np.arange(len(ids) - 1), ids[1:]].mean() for ids in lists]
    assert pipe.get_ppl(lists) == pytest.approx(wanted, abs=1e-5)
    assert pipe.get_ppl(lists[0]) + pipe.get_ppl("some text") == pytest.approx(wanted, abs=1e-5)


def test_sampling_stops_and_bans(pipe):
    def ids(**settings):
        return pipe("one", GenerationConfig(max_new_tokens=6, ignore_eos=True, **settings)).token_ids

    greedy = ids()
    with pytest.warns(UserWarning, match="top_k need do_sample=True"):
        assert ids(top_k=40) == greedy
    hot = {"do_sample": True, "temperature": 5.0}
    assert ids(**hot, random_seed=1) == ids(**hot, random_seed=1) != ids(**hot, random_seed=2)
    assert ids(stop_token_ids=[greedy[3]]) == greedy[: greedy.index(greedy[3])]
    assert not set(ids(bad_token_ids=greedy)) & set(greedy)

    def text(**settings):
        forced = {"type": "regex_schema", "regex_schema": "[XY]ZW"}
        return pipe("one", GenerationConfig(response_format=forced, **settings)).text

    assert (text(bad_words=["X"]), text(bad_words=["Y"], stop_words=["ZW"])) == ("YZW", "X")


@pytest.mark.parametrize("greedy", [{}, {"temperature": 0}, {"do_sample": True, "temperature": 0}])
def test_the_penalty_applies_to_greedy_decoding(pipe, folder, greedy):
    def answer(penalty):
        config = GenerationConfig(max_new_tokens=12, ignore_eos=True, repetition_penalty=penalty, **greedy)
        return pipe("one", config, do_preprocess=False).token_ids

    prompt, favoured = ids_of(folder, "one"), answer(0.02)
    assert set(favoured) <= {*prompt, favoured[0]} and not set(answer(1)) <= {*prompt, favoured[0]}


def test_a_choice_is_matched_letter_for_letter(pipe):
    for text in ["a.b|c*", "1/2 \\d (x)\n[é]", '<"^$">']:
        assert pipe("one", GenerationConfig(response_format=choice_format([text]))).text == text


def test_a_switch_that_is_none_has_its_default(pipe):
    unset = GenerationConfig(max_new_tokens=2, do_sample=None, ignore_eos=None, skip_special_tokens=None)
    assert pipe("one", unset) == pipe("one", GenerationConfig(max_new_tokens=2))


def test_a_setting_that_cannot_apply_is_an_error(pipe):
    with pytest.raises(NybbleError, match="do_sample is 'false', expected True or False"):
        pipe("one", GenerationConfig(do_sample="false", max_new_tokens=1))
    with pytest.raises(NybbleError, match="`do_preprocess=False` is for strings"):
        pipe([{"role": "user", "content": "one"}], SHORT, do_preprocess=False)


def test_a_large_batch_shows_progress_and_a_budget_is_cut_to_fit(pipe, capsys):
    configs = [GenerationConfig(max_new_tokens=1 + n % 2, ignore_eos=True) for n in range(40)]
    answers = pipe((f"prompt {n}" for n in range(40)), configs, use_tqdm=True)
    assert [each.generate_token_len for each in answers] == [1, 2] * 20
    assert "40/40" in capsys.readouterr().err
    assert pipe("X" * 250, ENDLESS, do_preprocess=False).generate_token_len == 6


async def test_inside_a_running_loop_and_from_threads(pipe):
    wanted = pipe("one", SHORT)
    assert await asyncio.gather(pipe.ainfer("one", SHORT), pipe.ainfer(["one"], SHORT)) == [wanted, [wanted]]
    assert "".join([piece.text async for piece in pipe.astream_infer("one", SHORT)]) == wanted.text
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(pipe, ["one"] * 3, [SHORT] * 3)) == [wanted] * 3


async def test_a_reader_that_leaves_cancels_its_work(pipe):
    engine = pipe._thread.llm.engine
    stream = pipe.stream_infer(["one"] * 200, ENDLESS)
    next(stream)
    stream.close()
    task = asyncio.create_task(pipe.ainfer(["two"] * 200, ENDLESS))
    await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    await pipe.ainfer("three", SHORT)
    assert engine.stats.running + engine.stats.waiting <= 1


@pytest.mark.parametrize(
    ("prompts", "config", "words"),
    [
        (["fine", "X" * 300], None, "prompt 1: This model's maximum context length is 256"),
        (["fine", 3], None, "prompt 1: Expected `array`"),
        ({"role": "user"}, None, "expected a string or a list, not dict"),
        (("describe", object()), None, "image"),
        (["a", "b"], [SHORT], "2 prompts and 1 generation configs"),
        ("a", {"top_k": 1}, "must be nybble's GenerationConfig"),
        ("a", GenerationConfig(n=2), "`n` must be 1"),
        ("a", GenerationConfig(max_new_tokens=0), "above 0"),
        ("a", GenerationConfig(do_sample=True, top_p=2), "top_p"),
        ("a", GenerationConfig(random_seed="x"), r"`gen_config\.random_seed`"),
        ("a", GenerationConfig(min_new_tokens=-1), r"`gen_config\.min_new_tokens`"),
        ("a", GenerationConfig(output_logits="all"), "output_logits is not supported"),
        ("a", GenerationConfig(bad_words=[""]), "cannot be empty"),
        ("a", GenerationConfig(stop_words=["\ud83c"]), "whole characters"),
        ("a", GenerationConfig(bad_words=[3]), "whole characters, not 3"),
        ("a", GenerationConfig(stop_token_ids=["</s>"]), "`stop_token_ids` must be a list of token ids"),
        ("a", GenerationConfig(bad_token_ids=[999]), "outside the model's vocabulary"),
    ],
)
def test_bad_calls(pipe, prompts, config, words):
    with pytest.raises(NybbleError, match=words):
        pipe(prompts, config)


def test_half_a_character_is_a_bad_call_without_a_template_too(pipe):
    for call in (pipe.get_ppl, lambda texts: pipe(texts, do_preprocess=False)):
        with pytest.raises(NybbleError, match=r"prompt 1: .* whole characters"):
            call(["fine", "half \ud83c"])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"backend_config": TurbomindEngineConfig(quant_policy=42)}, "quant policy is 0"),
        ({"backend_config": TurbomindEngineConfig(cache_max_entry_count=1.5)}, "share of the free memory"),
        ({"backend_config": TurbomindEngineConfig(rope_scaling_factor=2.0)}, "cannot be honoured"),
        ({"backend_config": TurbomindEngineConfig(tp=0)}, "tp is 0"),
        ({"log_level": "loud"}, "log_level is 'loud'"),
        ({"backend_config": PytorchEngineConfig(adapters={"a": "b"})}, "the adapter 'a': there is no folder"),
        ({"adapters": {"": "b"}}, "an adapter's name"),
        ({"backend_config": PytorchEngineConfig(device_type="ascend")}, "ascend"),
        ({"chat_template_config": ChatTemplateConfig("lama3")}, "did you mean llama3"),
        ({"chat_template_config": "{}", "kv_cash": "int8"}, "no option 'kv_cash'"),
        (
            {"backend_config": PytorchEngineConfig(model_format="gptq"), "device": "cpu"},
            "the weights are AWQ",
        ),
    ],
)
def test_bad_settings(folder, arguments, words):
    with pytest.raises(NybbleError, match=words):
        pipeline(folder, **arguments)


SCRIPT = """
import json, os, signal, sys
before = set(sys.modules)
import nybble
assert set(sys.modules) - before == {"nybble"}
from nybble import ChatTemplateConfig, GenerationConfig, NybbleError, PytorchEngineConfig, pipeline

template = ChatTemplateConfig("mine", user="U", assistant="A")
closed, left_open = (pipeline(sys.argv[1], PytorchEngineConfig(device_type="cpu"), template) for _ in "12")
ids = [each._thread.llm.engine._child._process.pid for each in (closed, left_open)]
length = left_open("X").input_token_len
stream = closed.stream_infer(["a"] * 100, GenerationConfig(max_new_tokens=1000, ignore_eos=True))
next(stream)
os.kill(ids[0], signal.SIGKILL)
ending = list(stream)[-1]
closed.close()
try:
    closed("a")
except NybbleError as error:
    print(json.dumps([ids, length, ending.finish_reason, ending.error_message, str(error)]))
"""


def test_a_script_with_no_main_guard_leaves_no_process(folder, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, tmp_path / "script.py", folder], capture_output=True, timeout=300)
    assert done.returncode == 0 and b"Traceback" not in done.stderr, done.stderr.decode()
    ids, length, finish, why, afterwards = json.loads(done.stdout)
    assert (length, finish, afterwards) == (len("UXA"), "error", "the pipeline is closed")
    assert "signal 9" in why
    assert not any(map(is_alive, ids))
