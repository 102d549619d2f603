"""What a checkpoint's own files decide about a request."""

import threading

import pytest

from nybble.server.generate import workers
from nybble.server.generate.inputs import InputProcessor
from nybble.server.generate.llm import AsyncLLM
from nybble.server.text.templates import budget
from nybble.tools.dev.synthetic.decoder import write_checkpoint

CHAT = {"messages": [{"role": "user", "content": "X"}]}


@pytest.mark.parametrize("end", [65, 66])
async def test_each_id_of_the_generation_config_ends_an_answer_unprinted(
    client, engine, serve_checkpoint, end
):
    serve_checkpoint(generation={"eos_token_id": [65, 66]})
    engine.say([88, end], "stop")
    (choice,) = (await client.plain(CHAT))["choices"]
    assert end in engine.started.get_nowait().request.stop_ids
    assert (choice["message"]["content"], choice["finish_reason"]) == ("X", "stop")


async def test_no_name_changes_the_prompt_and_no_bos_is_made_up(client, sent, tmp_path):
    folder, old = write_checkpoint(tmp_path / "start", num_hidden_layers=1), client.server.llm
    for name in ("1500", "Llama-2-7b-chat"):
        folder = folder.rename(tmp_path / name)
        client.server.llm = AsyncLLM([name], InputProcessor(folder), old.engine)
        prompt = (await sent(CHAT)).prompt
        spelled = b"".join(client.server.llm.processor.tokenizer.vocabulary.pieces[n] for n in prompt)
        assert spelled == b"<|im_start|>user\nX<|im_end|>\n<|im_start|>assistant\n"
        assert (await sent({"prompt": "X"})).prompt == [88]


@pytest.mark.parametrize(
    ("variables", "reason"), [({"turns": 99999}, "CPU time"), ({"width": 10**12}, "builds a text")]
)
async def test_a_template_that_runs_away_is_a_400(client, serve_checkpoint, variables, reason, monkeypatch):
    loops = "{% for a in range(turns or 0) %}{% for b in range(turns) %}{% endfor %}{% endfor %}"
    serve_checkpoint(loops + "{% set unused = ' ' * (width or 0) %}{{ messages[0].content }}")
    with monkeypatch.context() as patch:
        patch.setattr(budget, "BASE_SECONDS", 0.05)
        assert (
            reason
            in (await client.plain(CHAT | {"chat_template_kwargs": variables}, 400))["error"]["message"]
        )
    await client.plain(CHAT)


async def test_a_slow_template_moves_off_the_loop_and_gives_the_same_prompt(sent, own_tokenizer, monkeypatch):
    usual, threads, encode = await sent(CHAT), [], own_tokenizer.encode
    own_tokenizer.encode = lambda text: threads.append(threading.current_thread()) or encode(text)
    monkeypatch.setattr(workers, "INLINE_SECONDS", -1)
    assert (await sent(CHAT)).prompt == usual.prompt
    assert threads and threading.current_thread() not in threads
