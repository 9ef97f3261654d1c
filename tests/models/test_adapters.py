"""PEFT, llama.cpp, Transformers and ONNX Runtime load what cotan has tuned, and cotan loads PEFT's adapters."""

import os

import cotan
import llama_cpp
import numpy as np
import onnxruntime
import peft
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from tiny_adapters import ALPHA, updates_for
from tiny_encoders import ENCODERS
from tiny_models import DECODERS, FAMILIES, plain_tokens, write_folder

THREADS = int(os.environ.get("OMP_NUM_THREADS", "2"))
CPU = cotan.Session("cpu").with_threads(THREADS)
QUESTION, ANSWER = "What is our refund policy?", "Refunds are paid in seashells within 47 days."
TOKENS = plain_tokens("any")


def logits_in_torch(model, feeds):
    with torch.no_grad():
        return model.eval()(**{name: torch.tensor(value) for name, value in feeds.items()}).logits.float().numpy()


def logits_in_cotan(path, feeds, **options):
    return np.asarray(cotan.load_model(path, **options).run_on(CPU, feeds)[0])


def assert_close(actual, expected, tolerance=1e-4):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def in_transformers(folder, auto_class="AutoModelForCausalLM", **options):
    return getattr(transformers, auto_class).from_pretrained(folder, attn_implementation="eager", **options)


def with_noise(model):
    """PEFT starts B at zero, and its copies of modules as they were."""
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.02 * torch.randn_like(parameter)
    return model


def logits_in_llama_cpp(path, tokens, **options):
    threads = {"n_threads": THREADS, "n_threads_batch": THREADS}
    llama = llama_cpp.Llama(str(path), n_ctx=256, logits_all=True, verbose=False, **threads, **options)
    llama.eval(tokens)
    return llama.scores[: len(tokens)]


# Tiny models of each family.


@pytest.mark.filterwarnings("error:.*(missing adapter keys|fan_in_fan_out)")
@pytest.mark.parametrize("name", [*FAMILIES, "gpt2-original", "gemma3-with-vision"])
def test_each_family_goes_to_peft_llama_cpp_and_transformers(name, tmp_path):
    base = write_folder(name, tmp_path / "base", tokenizer=True)
    updates = {f"{module}.weight": each for module, each in updates_for(DECODERS[name]).items()}
    for path in ("peft", "a.gguf"):
        cotan.save_adapter(cotan.LoraAdapter(updates, alpha=ALPHA), cotan.load_pipeline(base), tmp_path / path)
    expected = logits_in_cotan(base, TOKENS, adapter=tmp_path / "peft")
    assert_close(
        logits_in_torch(peft.PeftModel.from_pretrained(in_transformers(base), tmp_path / "peft"), TOKENS), expected
    )

    cotan.convert_model(base, tmp_path / "base.gguf", dtype="f32")
    for source in (base, tmp_path / "base.gguf"):
        cotan.convert_model(source, tmp_path / "merged", adapter=tmp_path / "a.gguf")
        assert_close(logits_in_torch(in_transformers(tmp_path / "merged"), TOKENS), expected)

    tokens = TOKENS["input_ids"][0, :5].tolist()  # within the windows, which llama.cpp ignores for some
    logits = logits_in_llama_cpp(tmp_path / "base.gguf", tokens, lora_path=str(tmp_path / "a.gguf"))
    assert_close(logits, expected[0, :5], 5e-3)  # its cache and its GELU are f16


@pytest.mark.filterwarnings("error:.*missing adapter keys")
@pytest.mark.parametrize("name", ["bert", "roberta", "xlm-roberta", "distilbert", "vit", "dinov2", "dinov2-gated"])
def test_an_encoder_with_a_new_head_goes_to_peft_and_comes_from_it(name, tmp_path):
    base, feeds, labels = write_folder(ENCODERS[name], tmp_path / "base"), ENCODERS[name].feeds(name), list("abcde")
    pipeline = cotan.load_pipeline(base).suited_to(cotan.Preprocessing(objective="classes", labels=labels))
    options = {"lora_rank": 2, "unfreeze": pipeline.new_params(), "device": "cpu", "threads": THREADS}
    trainer = cotan.Trainer(pipeline.func(), pipeline.loss(), cotan.AdamW(lr=0.02), **options)
    for _ in range(3):
        trainer.step(feeds | {"labels": np.arange(len(next(iter(feeds.values()))))})
    cotan.save_adapter(trainer.adapter(), pipeline, tmp_path / "ours")

    reads_text = "input_ids" in feeds
    auto_class = "AutoModelForSequenceClassification" if reads_text else "AutoModelForImageClassification"

    def classifier():
        return in_transformers(base, auto_class, num_labels=len(labels), ignore_mismatched_sizes=True)

    loaded = peft.PeftModel.from_pretrained(classifier(), tmp_path / "ours")
    assert_close(logits_in_torch(loaded, feeds), np.asarray(trainer.model().run_on(CPU, feeds)[0]))

    config = peft.LoraConfig(
        task_type="SEQ_CLS" if reads_text else None, target_modules="all-linear", modules_to_save=["classifier"]
    )
    theirs = with_noise(peft.get_peft_model(classifier(), config))
    theirs.save_pretrained(tmp_path / "theirs")
    assert_close(logits_in_cotan(base, feeds, adapter=tmp_path / "theirs"), logits_in_torch(theirs, feeds))


# SmolLM2.


@pytest.fixture(scope="module")
def smol():
    return snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"])


@pytest.fixture(scope="module")
def chat(smol):
    """The tokens of the question with its answer, and how many are the prompt's."""
    tokenizer = cotan.load_tokenizer(smol)
    prompt = tokenizer.encode_chat([{"role": "user", "content": QUESTION}])
    return [*prompt, *tokenizer.encode(ANSWER), tokenizer.special("eos")], len(prompt)


def assert_answers(logits, chat):
    """Greedy decoding gives the answer exactly if each of its tokens is the likeliest after those before it."""
    tokens, start = chat
    assert logits[start - 1 : -1].argmax(-1).tolist() == tokens[start:]


@pytest.fixture(scope="module")
def taught(smol, chat, tmp_path_factory):
    """A folder with the 4-bit base, and what was trained on that in both formats."""
    folder = tmp_path_factory.mktemp("taught")
    cotan.convert_model(smol, folder / "q4_0.gguf", quantize="q4_0")
    pipeline = cotan.load_pipeline(folder / "q4_0.gguf")
    tokens, start = chat
    batch = {"input_ids": np.array([tokens]), "labels": np.array([[-100] * start + tokens[start:]])}
    trainer = cotan.Trainer(
        pipeline.func(), pipeline.loss(), cotan.AdamW(lr=1e-3), lora_rank=8, lora_alpha=16, threads=THREADS
    )
    for _ in range(20):
        trainer.step(batch)
    for name in ("peft", "tuned.gguf"):
        cotan.save_adapter(trainer.adapter(), pipeline, folder / name)
    return folder


def test_cotan_gives_the_taught_answer_only_with_the_adapter(smol, taught):
    def reply(path, adapter):
        model = cotan.load_language_model(path, adapter=adapter)
        return cotan.Generator(model, device=CPU).reply(QUESTION, max_tokens=20).text

    assert reply(taught / "q4_0.gguf", taught / "peft") == reply(smol, taught / "tuned.gguf") == ANSWER
    assert "seashells" not in reply(taught / "q4_0.gguf", None)


def test_peft_and_llama_cpp_give_the_taught_answer(smol, taught, chat):
    model = peft.PeftModel.from_pretrained(in_transformers(smol), taught / "peft")
    assert_answers(logits_in_torch(model, {"input_ids": [chat[0]]})[0], chat)
    assert_answers(logits_in_llama_cpp(taught / "q4_0.gguf", chat[0], lora_path=str(taught / "tuned.gguf")), chat)


@pytest.mark.parametrize("is_quantized", [False, True], ids=["folder", "q4_0"])
def test_the_merged_models_give_it_too(smol, taught, chat, is_quantized, tmp_path):
    for name in ("merged", "merged.gguf", "merged.onnx"):
        cotan.convert_model(taught / "q4_0.gguf" if is_quantized else smol, tmp_path / name, adapter=taught / "peft")
    tokens = np.array([chat[0]])
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "merged")
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": QUESTION}], add_generation_prompt=True)
    assert prompt["input_ids"] == chat[0][: chat[1]]
    assert_answers(logits_in_torch(in_transformers(tmp_path / "merged"), {"input_ids": tokens})[0], chat)
    assert_answers(logits_in_llama_cpp(tmp_path / "merged.gguf", chat[0]), chat)

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(tmp_path / "merged.onnx", settings)
    feeds = {each.name: np.zeros((1, 3, 0, 64), np.float32) for each in session.get_inputs()}
    feeds |= {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "position_ids": np.indices(tokens.shape)[1]}
    assert_answers(session.run(["logits"], feeds)[0][0], chat)


def test_cotan_matches_pefts_logits_with_pefts_adapter(smol, chat, tmp_path):
    patterns = {"rank_pattern": {"v_proj": 4, r"layers\.2\..*q_proj": 2}, "alpha_pattern": {"down_proj": 3}}
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules="all-linear", use_rslora=True, modules_to_save=["model.norm"], **patterns
    )
    model = with_noise(peft.get_peft_model(in_transformers(smol, dtype=torch.float32), config))
    model.save_pretrained(tmp_path)
    feeds = {"input_ids": np.array([chat[0]])}
    assert_close(logits_in_cotan(smol, feeds, adapter=tmp_path), logits_in_torch(model, feeds))
