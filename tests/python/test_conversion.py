"""Decoders go to GGUF and to ONNX with their logits, and a GGUF file that is no whole decoder is refused by name."""

import json
import shutil
from collections import Counter
from pathlib import Path

import cotan as package
import gguf
import numpy as np
import onnx
import onnxruntime
import pytest
from tiny_encoders import ENCODERS
from tiny_models import (
    DECODERS,
    FAMILIES,
    GEMMA2,
    LLAMA,
    LLAMA3,
    ORIGINAL,
    PHI3,
    QWEN2,
    VOCABULARY,
    longrope,
    placed_tokens,
    plain_tokens,
    write_folder,
)

PARTS = [f"m-0000{part}-of-00002.gguf" for part in (1, 2)]
TEXT = "the cat is sitting, or not"
# Those that GGUF cannot hold, each with the setting that the error names.
REFUSED = {
    "llama-biases": "hidden_act",
    "qwen3-layer-types": "attention_bias",
    "gemma2-no-caps": "attn_logit_softcapping",
    "gpt2-unscaled": "activation_function",
}
WIDE = LLAMA.with_config(hidden_size=256, num_hidden_layers=1)  # its matrices are converted only as they are written


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def folder_of(case, name="model", tokenizer=True):
    return write_folder(case, Path(name), tokenizer)


def logits_of(model, feeds=None):
    func = package.load_model(model) if isinstance(model, str | Path) else model
    return np.asarray(func.run_on("reference", feeds or plain_tokens("any"))[0])


def parameters_of(path):
    graph = package.load_model(path).graph(plain_tokens("any"))
    return {name: np.asarray(param.tensor) for name, param in graph.params().items()}


def assert_close(actual, expected, tolerance=2e-5):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def short_feeds(name):
    """A dynamic scaling starts past the context, where a GGUF file makes no promise."""
    length = DECODERS[name].config.get("max_position_embeddings")
    return {key: value[:, :length] for key, value in DECODERS[name].feeds(name).items()}


# GGUF


@pytest.mark.parametrize("name", [name for name in DECODERS if name not in REFUSED])
def test_a_folder_and_its_gguf_file_have_the_same_logits(name):
    package.convert_model(folder_of(name), "a.gguf", dtype="f32")
    assert_close(logits_of("a.gguf", short_feeds(name)), logits_of("model", short_feeds(name)))


@pytest.mark.parametrize("name", FAMILIES)
def test_the_gguf_package_knows_each_tensor_by_its_parameter(name):
    case = DECODERS[name].with_config(query_pre_attn_scalar=32) if "gemma" in name else DECODERS[name]
    package.convert_model(folder_of(case), "a.gguf", dtype="f32")
    reader = gguf.GGUFReader("a.gguf")
    architecture = {text: kind for kind, text in gguf.MODEL_ARCH_NAMES.items()}[
        reader.fields["general.architecture"].contents()
    ]
    names = gguf.get_tensor_name_map(architecture, 3)
    expected = {names.get_name(parameter, [".weight", ".bias"]) for parameter in case.tensors()}
    assert {tensor.name for tensor in reader.tensors} == expected

    parameters = parameters_of("a.gguf")
    assert parameters.keys() == case.tensors().keys()
    for parameter, values in case.tensors().items():
        np.testing.assert_allclose(parameters[parameter], values, rtol=0, atol=2e-7, err_msg=parameter)


def test_a_file_has_llamas_rows_permuted_and_gemmas_norms_with_one_added():
    def stored(case, name):
        package.convert_model(folder_of(case), "a.gguf", dtype="f32")
        return next(tensor.data for tensor in gguf.GGUFReader("a.gguf").tensors if tensor.name == name).copy()

    keys = LLAMA.tensors()["model.layers.1.self_attn.k_proj.weight"]
    np.testing.assert_array_equal(stored(LLAMA, "blk.1.attn_k.weight")[[0, 1, 2, 15, 17]], keys[[0, 8, 1, 15, 24]])
    np.testing.assert_array_equal(stored(GEMMA2, "output_norm.weight"), GEMMA2.tensors()["model.norm.weight"] + 1)


@pytest.mark.parametrize(("dtype", "kind"), [(None, "F16"), ("bf16", "BF16"), ("f32", "F32")])
def test_matrices_get_the_type_and_vectors_stay_f32(dtype, kind):
    package.convert_model(folder_of(WIDE), "a.gguf", dtype=dtype)
    reader = gguf.GGUFReader("a.gguf")
    assert {(len(tensor.shape), tensor.tensor_type.name) for tensor in reader.tensors} == {(1, "F32"), (2, kind)}
    assert gguf.LlamaFileType(reader.fields["general.file_type"].contents()).name.endswith(f"_{kind}")
    assert_close(logits_of("a.gguf"), logits_of("model"), 0.02)


@pytest.mark.parametrize("name", FAMILIES)
def test_quantized_tensors_stay_quantized_and_mean_their_numbers(name):
    package.convert_model(folder_of(name), "small.gguf", quantize="q4_0")
    tensors, metadata = package.load_gguf("small.gguf")
    package.save_gguf({key: tensor.numbers() for key, tensor in tensors.items()}, "floats.gguf", metadata=metadata)
    types = Counter(values.dtype.name for values in parameters_of("small.gguf").values())
    assert types["uint8"] == sum(tensor.format is not None for tensor in tensors.values()) > 8
    # The products may round their inputs to 8 bits.
    assert_close(logits_of("small.gguf"), logits_of("floats.gguf"), 0.04)

    package.save_language_model(package.load_language_model("small.gguf"), "again.gguf")
    for key, tensor in package.load_gguf("again.gguf").tensors.items():
        np.testing.assert_allclose(tensor.numbers(), tensors[key].numbers(), rtol=0, atol=2e-7)


def test_q4_k_m_is_a_mix_by_layer_from_a_folder_and_from_a_file(cotan):
    cotan(
        "convert",
        folder_of(WIDE.with_config(num_hidden_layers=8, head_dim=8, intermediate_size=32).but(dtype="F16")),
        "floats.gguf",
    )
    for source in "model", "floats.gguf":
        report = json.loads(cotan("convert", source, f"{source}.mix.gguf", "--quantize", "q4_k_m", "--json").stdout)
        types = {tensor["name"]: tensor["type"] for tensor in report["tensors"]}
        is_finer = [layer in (0, 3, 6, 7) for layer in range(8)]
        assert [types[f"blk.{layer}.attn_v.weight"] for layer in range(8)] == [
            "q6_k" if finer else "q4_k" for finer in is_finer
        ]
        assert [types[f"blk.{layer}.ffn_down.weight"] for layer in range(8)] == [
            "q8_0" if finer else "q5_0" for finer in is_finer
        ]
        assert [types[f"{name}.weight"] for name in ("token_embd", "blk.0.attn_q", "output")] == [
            "q4_k",
            "q4_k",
            "q6_k",
        ]
    mixed = package.load_gguf("model.mix.gguf")
    assert mixed.metadata["general.file_type"] == gguf.LlamaFileType.MOSTLY_Q4_K_M
    np.testing.assert_array_equal(logits_of("model.mix.gguf"), logits_of("floats.gguf.mix.gguf"))
    with pytest.raises(package.Error, match="no model"):
        package.quantize_gguf({"w": np.ones((2, 256), np.float32)}, "q4_k_m")


@pytest.mark.parametrize(
    ("case", "setting"),
    [
        *((DECODERS[name], setting) for name, setting in REFUSED.items()),
        (QWEN2.with_config(rope_scaling=LLAMA3 | {ORIGINAL: 32}), "rope_scaling"),
        (QWEN2.with_config(head_dim=8), "head_dim"),
        (GEMMA2.with_config(tie_word_embeddings=False), "tie_word_embeddings"),
        (LLAMA.with_config(eos_token_id=[2, 10, 11, 12]), "eos_token_id"),
    ],
)
def test_what_gguf_cannot_hold_is_refused(case, setting):
    with pytest.raises(package.Error, match=setting) as refusal:
        package.convert_model(folder_of(case), "a.gguf")
    assert refusal.value.kind == package.ErrorKind.Unsupported and not Path("a.gguf").exists()


def test_convert_says_where_llama_cpp_will_differ(cotan):
    assert "past 5 tokens" in cotan("convert", folder_of("mistral"), "a.gguf").stderr
    assert "folded into the queries" in cotan("convert", folder_of("gemma2", "b"), "a.gguf").stderr
    assert "no tokenizer" in cotan("convert", folder_of("llama", "c", tokenizer=False), "a.gguf").stderr
    assert cotan("convert", folder_of("llama", "d"), "a.gguf").stderr == ""


@pytest.mark.parametrize("output", ["a.gguf", "a.onnx"])
def test_a_model_is_saved_with_its_present_values_which_must_fit(output):
    name, model = (
        "model.layers.0.self_attn.q_proj.weight",
        package.load_language_model(folder_of(WIDE)),
    )
    values = np.random.default_rng(0).normal(0, 0.1, (256, 256)).astype(np.float32)
    package.save_language_model(model.with_params({name: values}), output, dtype="f32")
    before = Path(output).read_bytes()
    saved = package.load_language_model(output)
    expected = package.Generator(model.with_params({name: values})).generate([5, 6, 7], max_tokens=6).tokens
    assert package.Generator(saved).generate([5, 6, 7], max_tokens=6).tokens == expected
    assert package.Generator(model).generate([5, 6, 7], max_tokens=6).tokens != expected

    values[200, 3] = 1e5
    with pytest.raises(package.Error, match=f'"{name}" holds 100000, which is too large for f16'):
        package.save_language_model(model.with_params({name: values}), output, dtype="f16")
    assert Path(output).read_bytes() == before and len(list(Path().iterdir())) == 2


@pytest.mark.parametrize("output", ["a.gguf", PARTS[0], "a.onnx"])
def test_one_file_has_all_that_generating_needs(cotan, output):
    config = {"do_sample": True, "temperature": 0.5, "top_p": 0.75, "repetition_penalty": 1.25, "eos_token_id": [2, 40]}
    original = package.load_language_model(folder_of(LLAMA.but(files={"generation_config.json": config})))
    cotan("convert", "model", output, "--dtype", "f32")
    flags = [TEXT, "--max-tokens", "8", "--seed", "3", "--json", "--device", "cpu"]
    expected = json.loads(cotan("generate", "model", *flags).stdout)
    shutil.rmtree("model")
    actual = json.loads(cotan("generate", output, *flags).stdout)
    assert [actual[key] for key in ("prompt_tokens", "text")] == [expected[key] for key in ("prompt_tokens", "text")]
    saved = package.load_language_model(output)
    assert (saved.sampling, saved.context) == (original.sampling, original.context)
    assert sorted(saved.end_tokens) == [0, 2, 40]  # the first by its spelling


def test_a_folder_stands_for_its_one_onnx_file():
    folder_of(LLAMA.with_config(novelty=1).but(files={"generation_config.json": {"do_sample": True}}))
    Path("saved").mkdir()
    package.convert_model("model", "saved/a.onnx", ignored_settings="novelty")
    saved = package.load_language_model("saved")
    assert (saved.sampling.temperature, saved.tokenizer.size) == (1, VOCABULARY)
    with pytest.raises(package.Error, match="over itself"):
        package.convert_model("saved", "saved/a.onnx")


def test_convert_replaces_only_a_model_of_that_format(cotan):
    folder_of("llama")
    package.save_gguf({"data": np.ones(3, np.float32)}, "data.gguf")
    assert "would replace tensors" in cotan("convert", "model", "data.gguf", status=1).stderr
    shutil.copy("model/model.safetensors", "weights.onnx")
    assert "would replace" in cotan("convert", "model", "weights.onnx", "--quantize", "q8_0", status=1).stderr
    for _ in range(2):
        cotan("convert", "model", "model/a.gguf")
    with pytest.raises(package.Error, match="over itself"):
        package.convert_model("model/a.gguf", "model/../model/a.gguf", quantize="q4_0")
    assert "would overwrite" in cotan("convert", "model", "model/model.safetensors", status=2).stderr
    assert "--dtype is for" in cotan("convert", "model/a.gguf", "b.gguf", "--dtype", "f32", status=2).stderr


# Files that are no whole decoder


def edited(tensors=None, metadata=None, case=LLAMA):
    """A file in which those are set, or are removed where they are None."""
    package.convert_model(folder_of(case), "a.gguf", dtype="f32")
    file = package.load_gguf("a.gguf")
    tensors, metadata = (
        {key: value for key, value in (old | (new or {})).items() if value is not None}
        for old, new in [(file.tensors, tensors), (file.metadata, metadata)]
    )
    package.save_gguf(tensors, "edited.gguf", metadata=metadata)
    return "edited.gguf"


def ones(*shape):
    return np.ones(shape, np.float32)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("general.architecture", "mamba", 'lacks the architecture "mamba"'),
        ("general.architecture", None, "no model"),
        ("general.type", "adapter", '"adapter"'),
        ("llama.expert_count", 8, "llama.expert_count.*experts"),
        ("llama.attention.clamp_kqv", 8.0, "llama.attention.clamp_kqv"),
        ("llama.attention.causal", False, "llama.attention.causal"),
        ("llama.block_count", 2**30, "llama.block_count"),
        ("llama.block_count", 1, '"blk.1.attn_norm.weight"'),
        ("llama.embedding_length", None, "llama.embedding_length"),
        ("llama.feed_forward_length", [96, 96], "llama.feed_forward_length"),
        ("llama.attention.head_count", 0, "llama.attention.head_count"),
        ("llama.attention.head_count_kv", 3, "llama.attention.head_count_kv"),
        ("llama.attention.value_length", 8, "llama.attention.value_length"),
        ("llama.attention.layer_norm_rms_epsilon", float("nan"), "layer_norm_rms_epsilon"),
        ("llama.attention.sliding_window_pattern", [1], "each layer"),
        ("llama.rope.dimension_count", 8, "llama.rope.dimension_count"),
        ("llama.rope.scaling.type", "ntk", "ntk"),
        ("llama.rope.scaling.type", "longrope", "rope_factors_long"),
        ("tokenizer.ggml.eot_token_id", 5000, "end token 5000"),
    ],
)
def test_bad_metadata_is_refused_by_name(key, value, cause):
    with pytest.raises(package.Error, match=f"edited.gguf.*{cause}"):
        package.load_model(edited(metadata={key: value}))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("token_embd.weight", None),
        ("blk.1.ffn_up.weight", None),
        ("blk.1.attn_q.weight", ones(60, 64)),
        ("blk.1.attn_q.bias", ones(64)),
        ("blk.0.ffn_gate_inp.weight", ones(8, 64)),
        ("output_norm.weight", np.ones(64, np.int32)),
        ("rope_freqs.weight", ones(7)),
        ("rope_freqs.weight", 0 * ones(8)),
        ("rope_factors_short.weight", ones(8)),
    ],
)
def test_a_bad_tensor_is_refused_by_name(name, value):
    with pytest.raises(package.Error, match=f'edited.gguf.*"{name}"'):
        package.load_model(edited({name: value}))


def test_a_key_can_be_ignored_and_old_files_lack_some():
    lacking = dict.fromkeys(
        f"phi3.{key}" for key in ["attention.key_length", "attention.value_length", "rope.freq_base", "vocab_size"]
    )
    path = edited(metadata=lacking | {"phi3.novelty": 1, "phi3.attention.sliding_window": 0}, case=PHI3)
    assert_close(logits_of(package.load_model(path, ignored_settings=["phi3.novelty"])), logits_of("model"))


def test_keys_of_published_files_that_make_no_difference_pass():
    idle = {"gemma3.mm.tokens_per_image": 256, "gemma3.vision.block_count": 27, "gemma3.use_parallel_residual": True}
    assert_close(logits_of(edited(metadata=idle, case="gemma3")), logits_of("model"))


@pytest.mark.parametrize("is_special", [True, False])
def test_only_a_special_token_past_the_embedding_is_left_out(is_special):
    config = folder_of("gemma3") / "tokenizer_config.json"
    listed = {str(VOCABULARY): {"content": "<image_soft_token>", "special": is_special}}
    roles = {"mask_token": "<image_soft_token>"} if is_special else {}
    config.write_text(json.dumps(json.loads(config.read_text()) | roles | {"added_tokens_decoder": listed}))
    if not is_special:
        with pytest.raises(package.Error, match=f"embedding has only {VOCABULARY} rows"):
            package.convert_model("model", "a.gguf")
        return
    package.convert_model("model", "a.gguf")
    saved = package.load_tokenizer("a.gguf")
    assert (saved.size, saved.encode(TEXT)) == (VOCABULARY, package.load_tokenizer("model").encode(TEXT))
    assert "tokenizer.ggml.mask_token_id" not in package.load_gguf("a.gguf").metadata


# ONNX


def run_onnx(path, feeds, steps=1):
    """The logits from ONNX Runtime, with the last `steps - 1` tokens one at a time over the cache."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    rows, length = feeds["input_ids"].shape
    mask = feeds.get("attention_mask", np.ones((rows, length), np.int64))
    positions = feeds.get("position_ids", np.tile(np.arange(length), (rows, 1)))
    pasts = {
        past.name: np.zeros((rows, past.shape[1], 0, past.shape[3]), np.float32) for past in session.get_inputs()[3:]
    }
    parts, start = [], 0
    for end in range(length - steps + 1, length + 1):
        new = {"input_ids": feeds["input_ids"][:, start:end], "position_ids": positions[:, start:end]}
        logits, *presents = session.run(None, new | {"attention_mask": mask[:, :end]} | pasts)
        parts.append(logits)
        pasts, start = dict(zip(pasts, presents, strict=True)), end
    return np.concatenate(parts, 1)


@pytest.mark.parametrize("name", DECODERS)
def test_onnx_runtime_gives_a_folders_logits(name):
    package.convert_model(folder_of(name), "a.onnx")
    onnx.checker.check_model("a.onnx", full_check=True)
    feeds = DECODERS[name].feeds(name)
    follows_length = name in (
        "llama-dynamic",
        "phi3-longrope",
        "phi3-partial",
    )  # their past depends on what comes later
    actual = run_onnx("a.onnx", feeds, steps=1 if follows_length else 3)
    is_token = feeds.get("attention_mask", np.ones(actual.shape[:2])) == 1
    assert np.isfinite(actual).all()
    assert_close(actual[is_token], logits_of("model", feeds)[is_token])


@pytest.mark.parametrize(
    "case",
    [
        PHI3.with_config(**{ORIGINAL: 32}, rope_scaling=longrope(8, type="longrope")),
        DECODERS["llama-dynamic"].with_config(max_position_embeddings=32),
    ],
    ids=["longrope", "dynamic"],
)
def test_its_onnx_file_generates_up_to_where_the_rotation_changes(case):
    package.convert_model(folder_of(case), "a.onnx")
    ours, folder = (package.Generator(package.load_language_model(path)) for path in ("a.onnx", "model"))
    reply = ours.generate([5, 6, 7], ignore_end_tokens=True)
    assert reply.tokens == folder.generate([5, 6, 7], max_tokens=29, ignore_end_tokens=True).tokens


@pytest.mark.parametrize("name", FAMILIES)
def test_cotan_generates_with_its_onnx_file(name):
    package.convert_model(folder_of(name), "a.onnx")
    replies = [
        package.Generator(package.load_language_model(path)).complete(TEXT, max_tokens=8)
        for path in ("a.onnx", "model")
    ]
    assert replies[0].tokens == replies[1].tokens


@pytest.mark.parametrize(("name", "quantize"), [("qwen3", "q4_0"), ("gpt2", "q8_0"), ("llama", "q5_1")])
def test_a_quantized_gguf_file_becomes_onnx(cotan, name, quantize):
    cotan("convert", folder_of(name), "a.gguf", "--quantize", quantize)
    said = cotan("convert", "a.gguf", "a.onnx").stderr
    assert "MatMulNBits" in {node.op_type for node in onnx.load("a.onnx").graph.node}  # a last layer falls back to q8_0
    assert ("the numbers that they stand for" in said) == (quantize == "q5_1")
    assert_close(run_onnx("a.onnx", plain_tokens("any")), logits_of("a.gguf"), 0.04)


@pytest.mark.parametrize("quantize", ["int8", "q8_0"])
def test_a_folder_becomes_a_quantized_onnx_file(cotan, quantize):
    cotan("convert", folder_of("llama-smol"), "a.onnx", "--quantize", quantize, "--device", "cpu")
    assert sorted(path.name for path in Path().iterdir()) == ["a.onnx", "model"]
    assert {"MatMulNBits", "MatMulInteger"} & {node.op_type for node in onnx.load("a.onnx").graph.node}
    feeds = placed_tokens("any")
    is_token = feeds["attention_mask"] == 1
    assert_close(run_onnx("a.onnx", feeds)[is_token], logits_of("model", feeds)[is_token], 0.1)
    assert json.loads(cotan("generate", "a.onnx", TEXT, "--max-tokens", "2", "--json").stdout)["tokens"]


def test_an_error_in_quantizing_names_the_model_and_no_scratch_file(cotan):
    cotan("convert", folder_of("llama"), "a.gguf", "--quantize", "q8_0")
    done = cotan("convert", "a.gguf", "a.onnx", "--quantize", "int8", "--device", "cpu", status=1)
    assert "cannot quantize a.gguf: it is already quantized" in done.stderr


def test_an_encoder_becomes_onnx_but_not_gguf(cotan):
    folder = folder_of(ENCODERS["bert"], tokenizer=False)
    assert "only a decoder" in cotan("convert", folder, "a.gguf", status=1).stderr
    cotan("convert", folder, "a.onnx")
    session = onnxruntime.InferenceSession("a.onnx")
    for shape in (1, 3), (3, 7):
        feeds = {given.name: np.ones(shape, np.int64) for given in session.get_inputs()}
        feeds["input_ids"] = np.arange(np.prod(shape)).reshape(shape)
        assert_close(session.run(None, feeds)[0], logits_of(folder, feeds))
