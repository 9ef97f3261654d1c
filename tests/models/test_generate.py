"""Published language models generate what Transformers does in f32."""

import runpy
import sys
from pathlib import Path

import cotan
import huggingface_hub
import pytest
import torch
import transformers

EXAMPLE = Path(__file__).parents[2] / "examples/generate.py"
STORY = "The old lighthouse stood at the edge of the harbour, and every night its keeper"
QUESTIONS = ["What is the capital of France?", "And of Japan?"]


class Published:
    def __init__(self, repository):
        self.folder = huggingface_hub.snapshot_download(repository, allow_patterns=["*.json", "*.txt", "*.safetensors"])
        self.ours = cotan.load_language_model(self.folder)
        self.theirs = transformers.AutoModelForCausalLM.from_pretrained(self.folder, dtype=torch.float32)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(self.folder)

    def assert_same(self, reply, prompt, count, **settings):
        tokens = self.theirs.generate(torch.tensor([prompt]), max_new_tokens=count, **settings)[0, len(prompt) :]
        assert len(set(reply.tokens)) > 4, "a model that repeats one token would hide a wrong cache"
        assert (reply.prompt_tokens, reply.tokens) == (prompt, tokens.tolist())
        assert reply.text == self.tokenizer.decode(tokens, skip_special_tokens=True)


@pytest.fixture(scope="module")
def smol():
    return Published("HuggingFaceTB/SmolLM2-135M-Instruct")


def test_a_conversation_and_the_example(smol, monkeypatch, capsys):
    chat, messages, cached = cotan.Generator(smol.ours), [], 0
    for question in QUESTIONS:
        messages.append({"role": "user", "content": question})
        prompt = smol.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        reply = chat.reply(question, max_tokens=200)
        smol.assert_same(reply, prompt, 200)
        assert (reply.reason, reply.reused_tokens) == (cotan.StopReason.EndToken, cached)
        messages.append({"role": "assistant", "content": reply.text})
        cached = len(prompt) + len(reply.tokens) - 1

    capsys.readouterr()
    monkeypatch.setattr(sys, "argv", ["generate.py", smol.folder, *QUESTIONS])
    runpy.run_path(str(EXAMPLE))
    assert capsys.readouterr().out == "".join(f"{message['content']}\n" for message in messages[1::2])


@pytest.mark.parametrize("settings", [{}, {"repetition_penalty": 1.3}])
def test_a_raw_prompt(smol, settings):
    reply = cotan.Generator(smol.ours).complete(STORY, max_tokens=24, **settings)
    smol.assert_same(reply, smol.tokenizer.encode(STORY), 24, **settings)


def test_a_batch_of_gpt2():
    gpt2 = Published("distilbert/distilgpt2")
    prompts = [gpt2.tokenizer.encode(text) for text in (STORY, "The meaning of life")]
    for prompt, reply in zip(prompts, cotan.Generator(gpt2.ours).generate_batch(prompts, max_tokens=16), strict=True):
        gpt2.assert_same(reply, prompt, 16)
