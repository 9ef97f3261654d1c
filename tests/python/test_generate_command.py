"""cotan generate, in a pipe and on a terminal, and cotan bench of a language model."""

import contextlib
import fcntl
import json
import os
import pty
import select
import signal
import subprocess
import termios

import pytest
import tiny_models
from scripted_model import scripted_folder, token_of

CPU = ["--device", "cpu", "--threads", "1"]


@pytest.fixture(scope="module")
def polite(tmp_path_factory):
    return scripted_folder(tmp_path_factory.mktemp("polite"), "\nYés!", ends=True)


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    return scripted_folder(tmp_path_factory.mktemp("endless"), "\nab\n")


@pytest.fixture
def generate(cotan):
    return lambda *arguments, **options: cotan("generate", *arguments, *CPU, **options)


def with_template(folder, template):
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": template}))
    return folder


def tokens_of(text):
    return [token_of(byte) for byte in text.encode()]


def test_it_answers_a_prompt_or_standard_input(generate, polite):
    done = generate(polite, "Well?")
    assert (done.stdout, done.stderr) == ("Yés!\n", "")
    given = json.loads(generate(polite, "Well?", "--json").stdout)
    assert (given["text"], given["tokens"], given["reason"]) == ("Yés!", [*tokens_of("Yés!"), 2], "end_token")
    assert json.loads(generate(polite, "--json", input="Well?\n").stdout)["prompt_tokens"] == given["prompt_tokens"]
    assert generate(polite, "Well?", "--max-tokens", 1).stdout == "Y\n"


def test_raw_text_has_no_template_and_special_tokens_only_if_asked(generate, polite):
    def prompt_tokens(*arguments):
        return json.loads(generate(polite, "--raw", "--json", "--max-tokens", 0, *arguments).stdout)["prompt_tokens"]

    assert generate(polite, "--raw", "Y").stdout == "és!\n"
    assert 2 not in prompt_tokens("<|im_end|>")
    assert prompt_tokens("<|im_end|>", "--parse-special-tokens") == [2]
    assert prompt_tokens("") == [1]


def test_the_template_gets_the_system_message_and_the_variables(generate, tmp_path):
    model = with_template(scripted_folder(tmp_path, "a"), "{{ messages[0].content }}{{ count + 1 }}")
    done = generate(model, "x", "--system", "S=", "--variable", "count=6", "--max-tokens", 0, "--json")
    assert json.loads(done.stdout)["prompt_tokens"] == tokens_of("S=7")


def test_what_the_template_has_no_use_for_is_not_dropped_in_silence(generate, tmp_path):
    model = with_template(scripted_folder(tmp_path, "a"), "{{ messages[-1].content }}{{ thinks }}")
    assert "leaves out the system message" in generate(model, "x", "--system", "S", status=1).stderr
    done = generate(model, "x", "--variable", "thinks=1", "--variable", "thniks=1", "--max-tokens", 0)
    assert done.stderr == 'the chat template has no variable "thniks", so that makes no difference\n'


@pytest.mark.parametrize("template", [None, ""])
def test_a_model_without_a_template_continues_the_text_and_says_so(generate, tmp_path, template):
    model = with_template(scripted_folder(tmp_path, "abc", ends=True), template)
    done = generate(model, "a")
    assert (done.stdout, done.stderr) == ("bc\n", "this model has no chat template, so it continues the text\n")
    assert "no chat template" in generate(model, "a", "--system", "x", status=2).stderr


def test_sampling_is_seeded(generate, tmp_path):
    model = tiny_models.write_folder("llama", tmp_path, tokenizer=True)
    flags = [
        [],
        ["--top-p", 0.9, "--temperature", 0],
        ["--top-p", 0.9],
        ["--top-p", 0.9],
        ["--top-p", 0.9, "--seed", 1],
    ]
    greedy, zero, drawn, again, other = (generate(model, "a", "--max-tokens", 12, *each).stdout for each in flags)
    assert greedy == zero != drawn == again != other


def test_the_model_cannot_drive_a_terminal(generate, tmp_path):
    model = scripted_folder(tmp_path, "a\x1b[2J\t\u009b\r\x07\n", ends=True)
    assert generate(model, "--raw", "a").stdout == "\\x1b[2J\t\\u009b\\x0d\\x07\n\n"
    assert json.loads(generate(model, "--raw", "a", "--json").stdout)["text"] == "\x1b[2J\t\u009b\r\x07\n"


def test_the_context_ends_a_reply_and_refuses_a_longer_prompt(generate, tmp_path):
    model = scripted_folder(tmp_path, "xyx", config={"max_position_embeddings": 5})
    done = generate(model, "--raw", "x")
    assert (done.stdout, "context of 5 tokens is full" in done.stderr) == ("yxyx\n", True)
    assert "has 6 tokens, but the model's context holds 5" in generate(model, "--raw", "x" * 6, status=1).stderr


@pytest.mark.parametrize(
    "flags",
    [
        ["--top-p", 2],
        ["--temperature", -1],
        ["--raw", "--system", "x"],
        ["--parse-special-tokens"],
        ["--variable", "x"],
    ],
)
def test_wrong_usage_is_found_before_the_model_is_opened(generate, flags):
    assert flags[0] in generate("missing", "a", *flags, status=2).stderr


@contextlib.contextmanager
def started(*arguments, **options):
    with subprocess.Popen([*map(str, arguments), *CPU], **options) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize(("restores_signals", "status"), [(True, -signal.SIGPIPE), (False, 1)])
def test_a_closed_pipe_ends_it(command, endless, restores_signals, status):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "restore_signals": restores_signals}
    with started(command, "generate", endless, "Go", **options) as process:
        assert process.stdout.read(3) == b"ab\n"
        process.stdout.close()
        assert process.wait(60) == status


def heed_ctrl_c():
    """The tests may run in the background, where it is ignored."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def test_ctrl_c_ends_a_single_reply_and_then_the_command(command, endless):
    with started(command, "generate", endless, "Go", stdout=subprocess.PIPE, preexec_fn=heed_ctrl_c) as process:
        assert process.stdout.read(3) == b"ab\n"
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == -signal.SIGINT


@pytest.mark.parametrize(("last_key", "status"), [(b"\x03", -signal.SIGINT), (b"\x04", 0)])
def test_on_a_terminal_it_converses_and_ctrl_c_ends_only_the_reply(command, endless, last_key, status):
    keyboard, terminal = pty.openpty()

    def take_terminal():
        heed_ctrl_c()
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)

    def wait_for(text):
        shown = b""
        while text not in shown:
            assert select.select([keyboard], [], [], 60)[0], shown
            shown += os.read(keyboard, 4096)

    streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal)
    with started(command, "generate", endless, **streams, start_new_session=True, preexec_fn=take_terminal) as process:
        wait_for(b"> ")
        os.write(keyboard, b"\xff\n")  # a mistake, after which it goes on
        wait_for(b"\n> ")
        for turn in (b"One\n", b"Two\n"):
            os.write(keyboard, turn)
            wait_for(b"ab\r\nab")
            os.write(keyboard, b"\x03")
            wait_for(b"\n> ")
        os.write(keyboard, last_key)
        assert process.wait(60) == status
    os.close(keyboard)
    os.close(terminal)


def test_bench_needs_no_tokenizer_and_profiles_both_parts(cotan, tmp_path):
    model, trace = tiny_models.write_folder("llama", tmp_path), tmp_path / "trace.json"
    bench = ["bench", model, *CPU, "--seconds", 0.01]
    figures = json.loads(cotan(*bench, "--prompt", 140, "--generate", 8, "--context", 30, "--json").stdout)
    assert min(figures["prompt_tokens_per_second"], figures["tokens_per_second"], figures["first_token_ms"]) > 0
    assert json.loads(cotan(*bench, "--generate", 2, "--json").stdout)["prompt_tokens_per_second"] is None

    shown = cotan(*bench, "--prompt", 144, "--generate", 2, "--context", 30, "--profile", trace).stdout
    assert shown.index("tokens/s") < shown.index("the prompt\n") < shown.index("one token\n")
    assert shown.count("their bounds add up to") == 2
    steps = [event for event in json.loads(trace.read_text())["traceEvents"] if "cached_attention" in event["name"]]
    assert [step["args"]["results"][1] for step in steps[::2]] == [f"f32[1,{size},4,16]" for size in (128, 16, 1)]
    assert "context of 256" in cotan(*bench, "--prompt", 250, "--generate", 6, status=2).stderr
