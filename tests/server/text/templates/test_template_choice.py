import json

import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from nybble import ChatTemplateConfig, NybbleError
from nybble.server.api.openai.messages import EarlierFunctionCall, EarlierToolCall, Message
from nybble.server.generate.inputs import InputProcessor
from nybble.server.text.templates.choice import choose_template, template_names
from nybble.server.text.templates.template import ChatTemplate
from nybble.tools.dev.synthetic.decoder import write_checkpoint

CHATML = {
    "model_name": "mine",
    "system": "<|im_start|>system\n",
    "meta_instruction": "你好",
    "eosys": "<|im_end|>\n",
    "user": "<|im_start|>user\n",
    "eoh": "<|im_end|>\n",
    "assistant": "<|im_start|>assistant\n",
    "eoa": "<|im_end|>",
    "separator": "\n",
    "capability": "chat",
    "tool": None,
    "stop_words": ["<|im_end|>"],
}
TALK = [("user", "Q1"), ("assistant", "A1"), ("user", "Q2")]


def render(choice, turns=TALK):
    return ChatTemplate(choice.source, {}).render([{"role": role, "content": text} for role, text in turns])


def chatml(*turns):
    return (
        "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in turns) + "<|im_start|>assistant\n"
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_people_save_them(tmp_path, encoding):
    def saved(name, text):
        (tmp_path / name).write_bytes(text.replace("\n", "\r\n").encode(encoding))
        return choose_template(str(tmp_path / name))

    shouted = {key.upper(): value for key, value in CHATML.items()}
    choice = saved("template.txt", "\n" + json.dumps(shouted, indent=2, ensure_ascii=False))
    assert (render(choice), choice.stop_words) == (chatml(("system", "你好"), *TALK), ("<|im_end|>",))
    jinja = saved("template.jinja", "{% for m in messages %}\n→{{ m.content }}\n{% endfor %}\n")
    assert render(jinja) == "→Q1\n→A1\n→Q2\n"


MARKERS = ("system", "meta_instruction", "eosys", "user", "eoh", "assistant", "eoa", "separator")
TEXT = st.lists(
    st.sampled_from(["{{", "%}", "{#", '"', "'", "\\", "\n", "\r", "\0", "\u2028", "é", "😀", "CALLS"])
)


@hypothesis_settings(max_examples=25)
@given(
    st.fixed_dictionaries(dict.fromkeys(MARKERS, TEXT.map("".join))),
    st.lists(st.sampled_from(["system", "user", "assistant"]), min_size=1, max_size=4),
)
def test_any_markers_follow_lmdeploys_rules(keys, roles):
    closer = keys["eoa"] + keys["separator"]
    closers = {"system": keys["eosys"], "user": keys["eoh"], "assistant": closer}
    wanted = "" if roles[0] == "system" else keys["system"] + keys["meta_instruction"] + keys["eosys"]
    wanted += "".join(keys[role] + "text" + closers[role] for role in roles)
    wanted = wanted.removesuffix(closer) if roles[-1] == "assistant" else wanted + keys["assistant"]
    assert render(choose_template(json.dumps(keys)), [(role, "text") for role in roles]) == wanted


def test_built_in_names():
    assert render(choose_template("Qwen")) == chatml(("system", "You are a helpful assistant."), *TALK)
    assert render(choose_template('{"model_name": "internlm2", "meta_instruction": "S"}')) == chatml(
        ("system", "S"), *TALK
    )
    assert render(choose_template("llama2"), [("system", "S"), *TALK]) == (
        "[INST] <<SYS>>\nS\n<</SYS>>\n\nQ1 [/INST] A1</s><s>[INST] Q2 [/INST] "
    )
    assert render(choose_template("llama3"), TALK[:1]) == (
        "<|start_header_id|>user<|end_header_id|>\n\nQ1<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n"
    )
    assert choose_template("hf") == choose_template(None)
    for name in set(template_names()) - {"hf"}:
        text = render(choose_template(name))
        assert 0 <= text.find("Q1") < text.find("A1") < text.find("Q2"), name


def test_a_default_system_prompt_for_the_models_own_template_and_markers_for_tools(tmp_path):
    folder = write_checkpoint(tmp_path, num_hidden_layers=1)
    model = InputProcessor(folder, choose_template('{"meta_instruction": "{{ S"}'))
    assert model.chat_prompt([{"role": "user", "content": "Q"}], [], {}).text == chatml(
        ("system", "{{ S"), ("user", "Q")
    )
    assert model.chat_prompt([{"role": "system", "content": "T"}], [], {}).text == chatml(("system", "T"))

    model = InputProcessor(
        folder, choose_template('{"user": "U:", "assistant": "A:", "tool": "T:", "eotool": ";"}')
    )
    call = EarlierToolCall(EarlierFunctionCall("f", "{}"))
    messages = [Message("user", "Q"), Message("assistant", tool_calls=[call]), Message("tool", "R")]
    assert (
        model.chat_prompt([each.for_template() for each in messages], [], {}).text
        == 'U:QA:<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>T:R;A:'
    )


def test_the_config_class_goes_through_json(tmp_path):
    config = ChatTemplateConfig(**CHATML)
    config.to_json(tmp_path / "t.json")
    assert (
        ChatTemplateConfig.from_json(tmp_path / "t.json")
        == ChatTemplateConfig.from_json(config.to_json())
        == config
    )
    assert config.choice() == choose_template(str(tmp_path / "t.json"))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b'{"asistant": "A"}', r"unknown key 'asistant' \(did you mean assistant"),
        (b'{"zzz": 1}', "the keys are model_name"),
        (b'{"user": "U",}', "not valid JSON.*line 1"),
        (b'{"user": "\\ud800"}', "not valid JSON"),
        (b'{"user": ' + b"[" * 100_000, "not valid JSON"),
        (b'{"user": 3}', "user is 3, expected a string"),
        (b'{"stop_words": [1]}', "expected a list of at most 64 strings"),
        (b'{"model_name": "lama3"}', r"not a built-in template \(did you mean llama3"),
        (b'{"capability": "infilling"}', "expected chat or completion"),
        (b"", "neither LMDeploy's JSON nor a Jinja template"),
        (b"\xff\x01 messages", "not UTF-8 or UTF-16"),
        (b" " * (1 << 20) + b"messages", "1 MiB"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_a_bad_file_is_named(tmp_path, content, words):
    (tmp_path / "bad").write_bytes(content)
    with pytest.raises(NybbleError, match=words) as refusal:
        choose_template(str(tmp_path / "bad"))
    assert str(tmp_path / "bad") in str(refusal.value)


def test_a_mistyped_name():
    with pytest.raises(NybbleError, match=r"did you mean vicuna.*nybble list"):
        choose_template("vicunna")
