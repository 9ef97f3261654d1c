"""Adapters are written, read and merged on every kind of base, and one for another model is refused."""

import json
import re
from pathlib import Path

import cotan as package
import gguf
import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.numpy
import tiny_tokenizers
import tokenizers
from tiny_adapters import ALPHA, RANK, updates_for, write_merged, write_peft
from tiny_encoders import ENCODERS
from tiny_models import DECODERS, FAMILIES, GPT2, LLAMA, LLAMA3, ORIGINAL, plain_tokens, write_folder, write_safetensors

TOKENS = plain_tokens("any")
BF16 = LLAMA.with_config(tie_word_embeddings=True).but(dtype="BF16")
QUERY = "model.layers.0.self_attn.q_proj"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def base(case=LLAMA, name="base"):
    return write_folder(case, Path(name), tokenizer=True)


def logits_of(model, feeds=TOKENS, **options):
    func = package.load_model(model, **options) if isinstance(model, str | Path) else model
    return np.asarray(func.run_on("reference", feeds)[0])


def assert_close(actual, expected, tolerance=2e-5):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def save(updates, model, path, **options):
    """The weights of `model` have the names of the folder's."""
    adapter = package.LoraAdapter({f"{m}.weight": each for m, each in updates.items()}, alpha=ALPHA, **options)
    package.save_adapter(adapter, package.load_pipeline(model), path)
    return path


def config_of(adapter):
    return json.loads(Path(adapter, "adapter_config.json").read_text())


def trained(pipeline, steps=2, feeds=TOKENS, loss=None, lr=1e-2, **options):
    loss = loss or package.next_token_loss("input_ids")
    trainer = package.Trainer(pipeline.func(), loss, package.AdamW(lr=lr), device="cpu", threads=1, **options)
    for _ in range(steps):
        trainer.step(feeds)
    return trainer


def refused(match, model="base", **options):
    with pytest.raises(package.Error, match=match):
        package.load_model(model, **{"adapter": "peft"} | options)


# Reading and writing


@pytest.mark.parametrize("name", [*FAMILIES, "gpt2-original", "gpt2-padded"])
def test_both_formats_give_the_merged_logits_on_a_folder_and_on_its_gguf_file(name):
    case = DECODERS[name]
    updates = updates_for(case)
    expected = logits_of(write_merged(case, Path("merged"), updates))
    assert np.abs(expected - logits_of(base(case))).max() > 0.1 * np.abs(expected).max()
    package.convert_model("base", "base.gguf", dtype="f32")
    assert_close(logits_of("base", adapter=save(updates, "base", "peft")), expected)
    assert_close(logits_of("base", adapter=save(updates, "base", "a.gguf")), expected)
    assert_close(logits_of("base.gguf", adapter="a.gguf"), expected)
    if "gemma" in name or name == "gpt2-padded":
        refused("scale of attention folded into its queries", "base.gguf")
    else:
        assert_close(logits_of("base.gguf", adapter="peft"), expected)


@pytest.mark.parametrize(
    ("name", "targets", "first"),
    [
        ("llama-headless", "down_proj gate_proj k_proj o_proj q_proj up_proj v_proj", "model.layers.0.mlp.down_proj"),
        ("phi3", "down_proj gate_up_proj o_proj qkv_proj", "model.layers.0.mlp.down_proj"),
        ("gpt2-original", "c_attn c_fc c_proj", "transformer.h.0.attn.c_attn"),
    ],
)
def test_a_folder_has_pefts_names_and_settings(name, targets, first):
    config = config_of(save(updates_for(DECODERS[name]), base(DECODERS[name]), "peft"))
    assert config["target_modules"] == targets.split()
    assert (config["task_type"], config["r"], config["lora_alpha"]) == ("CAUSAL_LM", RANK, ALPHA)
    assert config["fan_in_fan_out"] == name.startswith("gpt2")
    tensors = safetensors.numpy.load_file("peft/adapter_model.safetensors")
    assert min(tensors) == f"base_model.model.{first}.lora_A.weight"


def test_targets_pick_only_the_adapted_modules_and_other_ranks_are_listed():
    updates = updates_for(LLAMA, ranks={"q_proj": 2})
    updates = {module: each for module, each in updates.items() if module == QUERY or "v_proj" in module}
    config = config_of(save(updates, base(), "peft"))
    assert (config["target_modules"], config["rank_pattern"]) == (["0.self_attn.q_proj", "v_proj"], {QUERY: 2})
    assert_close(logits_of("base", adapter="peft"), logits_of(write_merged(LLAMA, Path("merged"), updates)))


def test_a_gguf_adapter_has_llama_cpps_keys_names_and_rows():
    updates = updates_for(LLAMA)
    reader = gguf.GGUFReader(save(updates, base(), "a.gguf"))
    keys = ["general.type", "general.architecture", "adapter.type", "adapter.lora.alpha"]
    assert [reader.fields[key].contents() for key in keys] == ["adapter", "llama", "lora", ALPHA]
    stored = {tensor.name: tensor.data for tensor in reader.tensors}
    a, b = updates["model.layers.1.self_attn.k_proj"]
    np.testing.assert_array_equal(stored["blk.1.attn_k.weight.lora_a"], a)
    np.testing.assert_array_equal(stored["blk.1.attn_k.weight.lora_b"][[0, 1, 2, 15, 17]], b[[0, 8, 1, 15, 24]])
    np.testing.assert_array_equal(stored["blk.0.ffn_down.weight.lora_b"], updates["model.layers.0.mlp.down_proj"][1])


def test_rslora_and_the_patterns_set_each_modules_scale():
    updates = updates_for(LLAMA, ranks={"q_proj": 2})
    alphas = {r"layers\.1\..*_proj": 1, "proj": 100, "q_proj": 3}  # the first that matches whole names counts
    write_peft(Path("peft"), updates, use_rslora=True, rank_pattern={"q_proj": 2}, alpha_pattern=alphas)

    def scale(module, rank):
        return (1 if ".1." in module else 3 if "q_proj" in module else ALPHA) / np.sqrt(rank)

    assert_close(logits_of(base(), adapter="peft"), logits_of(write_merged(LLAMA, Path("merged"), updates, scale)))


def test_tensors_that_were_trained_in_full_keep_their_bits_on_a_narrower_base():
    updates, table = updates_for(BF16), BF16.tensors()["model.embed_tokens.weight"] * np.float32(1.001)
    whole = {"model.embed_tokens.weight": table, "model.norm.weight": np.linspace(0, 1, 64, dtype=np.float32)}
    expected = logits_of(write_merged(BF16, Path("merged"), updates, tensors=whole))
    write_peft(Path("peft"), updates, whole | {"lm_head.weight": table}, modules_to_save=["embed_tokens", "lm_head"])
    assert_close(logits_of(base(BF16), adapter="peft"), expected)
    write_peft(Path("peft"), updates, whole, modules_to_save=["embed_tokens"])
    refused("modules_to_save part")
    save(updates, "base", "ours", trained=whole)
    assert config_of("ours")["modules_to_save"] == ["model.norm"]  # a copy of the table would be untied
    assert_close(logits_of("base", adapter="ours"), expected)
    with pytest.raises(package.Error, match="was trained in full; name a folder"):
        save(updates, "base", "a.gguf", trained=whole)


@pytest.mark.parametrize("case", [LLAMA, GPT2], ids=["llama", "gpt2"])
@pytest.mark.parametrize("form", ["q4_0.gguf", "f32.onnx", "q4_0.onnx"])
def test_an_update_stays_apart_on_any_base_and_generation_follows_it(case, form):
    updates = updates_for(case)
    save(updates, base(case), "peft")
    save(updates, "base", "a.gguf")
    package.convert_model("base", "q4_0.gguf", quantize="q4_0")
    package.convert_model("q4_0.gguf", "q4_0.onnx")
    package.convert_model("base", "f32.onnx")
    package.convert_model("q4_0.gguf", "dequantized", dtype="f32")
    expected = logits_of("base" if "f32" in form else "dequantized", adapter="peft")
    for adapter in ("peft", "a.gguf"):
        model = package.load_language_model(form, adapter=adapter)
        assert_close(logits_of(model.func), expected)
    reply = package.Generator(model, device="reference", cache_type="f32").generate(
        TOKENS["input_ids"][0].tolist(), max_tokens=1
    )
    assert reply.tokens == [expected[0, -1].argmax()]


def as_genai(path):
    """Joins the queries, keys and values of cotan's ONNX file, and names the weights as GenAI's exporter does."""
    model = onnx.load(path)
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    turned = {node.output[0]: node.input[0] for node in model.graph.node if node.input and "proj" in node.input[0]}
    turned = {name: weight for name, weight in turned.items() if weight in stored}
    nodes, parts = [], []
    for node in model.graph.node:
        if node.op_type == "MatMul" and node.input[1] in turned:
            weight = turned[node.input[1]]
            parts.append((node.output[0], stored.pop(weight)))
            if "q_proj" in weight or "k_proj" in weight:
                continue
            name = (
                weight.replace("self_attn", "attn").replace("v_proj", "qkv_proj").replace(".weight", ".MatMul.weight")
            )
            stored[name] = np.concatenate([matrix for _, matrix in parts]).T
            stored[name + "/sizes"] = np.array([len(matrix) for _, matrix in parts])
            nodes.append(onnx.helper.make_node("MatMul", [node.input[0], name], [name + "/y"]))
            nodes.append(onnx.helper.make_node("Split", [name + "/y", name + "/sizes"], [y for y, _ in parts], axis=-1))
            parts = []
        elif node.output[0] not in turned:
            nodes.append(node)
    tensors = [onnx.numpy_helper.from_array(values, name) for name, values in stored.items()]
    graph = onnx.helper.make_graph(nodes, "genai", model.graph.input, model.graph.output, tensors)
    Path("genai").mkdir()
    onnx.save(onnx.helper.make_model(graph, opset_imports=model.opset_import, ir_version=9), "genai/model.onnx")
    decoder = {"filename": "model.onnx", "head_size": 16, "num_hidden_layers": 2}
    config = {"model": {"type": "llama", "context_length": 64, "decoder": decoder}}
    Path("genai/genai_config.json").write_text(json.dumps(config))


def test_genais_joined_queries_keys_and_values_take_and_give_three_updates():
    package.convert_model(base(), "a.onnx")
    as_genai("a.onnx")
    updates = updates_for(LLAMA)
    assert_close(logits_of("genai", adapter=save(updates, "base", "a.gguf")), logits_of("base", adapter="a.gguf"))
    pipeline = package.load_pipeline("genai", adapter="a.gguf")
    package.save_adapter(
        trained(pipeline, steps=1, lr=0, feeds=with_empty_past(), lora_rank=2).adapter(), pipeline, "peft"
    )
    assert_close(logits_of("base", adapter="peft"), logits_of("base", adapter="a.gguf"))


def with_empty_past():
    tokens = TOKENS["input_ids"]
    empty = np.zeros((len(tokens), 2, 0, 16), np.float32)
    pasts = {f"past_key_values.{layer}.{part}": empty for layer in range(2) for part in ("key", "value")}
    return pasts | TOKENS | {"attention_mask": np.ones_like(tokens), "position_ids": np.indices(tokens.shape)[1]}


# Training


@pytest.mark.parametrize("model", ["base", "q4_0.gguf"])
def test_training_goes_on_from_an_adapter_and_saves_the_whole_update(model):
    package.convert_model(base(), "q4_0.gguf", quantize="q4_0")
    pipeline = package.load_pipeline(model)
    first = trained(
        pipeline, lora_rank=2, lora_alpha=8, train_only="*_proj.weight", freeze="*mlp*", unfreeze="*.norm.*"
    )
    package.save_adapter(first.adapter(), pipeline, "first")
    assert_close(logits_of(model, adapter="first"), logits_of(first.model()))

    pipeline = package.load_pipeline(model, adapter="first")
    second = trained(pipeline, steps=0, lora_rank=3)
    assert second.step(TOKENS).loss() == pytest.approx(first.step(TOKENS).loss(), rel=1e-4)
    package.save_adapter(second.adapter(), pipeline, "second")
    assert config_of("second")["modules_to_save"] == ["model.norm"]
    assert_close(logits_of(model, adapter="second"), logits_of(second.model()))


def test_the_command_goes_on_from_an_adapter_and_merges_all_of_it(cotan):
    save(updates_for(BF16), base(BF16), "first.gguf")
    Path("chats.jsonl").write_text('{"prompt": "the cat", "completion": "is sitting"}\n' * 4)
    flags = ["--data", "chats.jsonl", "--epochs", 1, "--threads", 1, "--json"]
    done = cotan("train", "base", "--adapter", "first.gguf", *flags, "--adapter-output", "peft", "--output", "a.onnx")
    assert json.loads(done.stdout)["updates_apart"] == []
    first, second = logits_of("base", adapter="first.gguf"), logits_of("base", adapter="peft")
    change = np.abs(first - logits_of("base")).max()
    assert 0 < np.abs(second - first).max() < 0.1 * change
    assert np.abs(logits_of("a.onnx") - second).max() < 0.05 * change


def test_a_trainers_weights_keep_an_update_that_bf16_would_round_away():
    pipeline = package.load_pipeline(base(BF16))
    trainer = trained(pipeline, lr=1e-4, lora_rank=2)
    assert f"{QUERY}.weight#lora_b" in trainer.weights()
    package.save_adapter(trainer.adapter(), pipeline, "peft")
    np.testing.assert_array_equal(logits_of(trainer.model()), logits_of("base", adapter="peft"))


def test_an_adapter_needs_lora_and_the_model_as_it_was():
    pipeline = package.load_pipeline(base())
    with pytest.raises(package.Error, match="no LoRA updates"):
        trained(pipeline, steps=1).adapter()
    trainer = trained(pipeline, steps=1, lora_rank=2)
    with pytest.raises(package.Error, match="as it was before training"):
        package.save_adapter(trainer.adapter(), pipeline.with_params(trainer.weights()), "peft")


@pytest.mark.parametrize(
    ("name", "task", "head"),
    [("bert", "SEQ_CLS", ["classifier"]), ("roberta", "SEQ_CLS", ["classifier"]), ("dinov2", None, ["classifier"])],
)
def test_an_encoders_adapter_brings_its_head_and_labels(name, task, head):
    feeds, labels = ENCODERS[name].feeds(name), ["cold", "mild", "warm"]
    pipeline = package.load_pipeline(write_folder(ENCODERS[name], Path("base")))
    pipeline = pipeline.suited_to(package.Preprocessing(objective="classes", labels=labels), seed=5)
    batch = feeds | {"labels": np.arange(len(next(iter(feeds.values())))) % 3}
    trainer = trained(pipeline, feeds=batch, loss=pipeline.loss(), lora_rank=2, unfreeze=pipeline.new_params()[-2:])
    package.save_adapter(trainer.adapter(), pipeline, "peft")
    assert (config_of("peft")["task_type"], config_of("peft")["modules_to_save"]) == (task, head)

    expected, loaded = logits_of(trainer.model(), feeds), package.load_pipeline("base", adapter="peft")
    assert loaded.preprocessing.labels == labels
    assert_close(logits_of(loaded.func(), feeds), expected)
    assert_close(logits_of("base", feeds, adapter="peft"), expected)
    for output in ("merged", "merged.onnx"):
        package.convert_model("base", output, adapter="peft")
        merged = package.load_pipeline(output)
        assert merged.preprocessing.labels == labels
        assert not any("#" in param.name for param in merged.func().params())
        assert_close(logits_of(merged.func(), feeds), expected)


def test_vits_modules_are_written_under_both_of_transformers_names_and_read_under_either():
    case, older = ENCODERS["vit"], "vit.encoder.layer.1.attention.output.dense"
    updates, feeds = {older: updates_for(case)[older]}, case.feeds("vit")
    expected = logits_of(write_merged(case, Path("merged"), updates), feeds)
    config = config_of(save(updates, write_folder(case, Path("base")), "both"))
    assert config["target_modules"] == ["1.attention.o_proj", "1.attention.output.dense"]
    write_peft(Path("newer"), {"vit.layers.1.attention.o_proj": updates[older]})
    for adapter in ("both", "newer"):
        assert_close(logits_of("base", feeds, adapter=adapter), expected)


# Refusals


def test_an_adapter_for_other_names_or_shapes_is_refused():
    save(updates_for(LLAMA), base(), "peft")
    save(updates_for(LLAMA), "base", "a.gguf")
    narrow, shallow = LLAMA.with_config(intermediate_size=32), LLAMA.with_config(num_hidden_layers=1)
    refused(r"another model: its update of .*down_proj\" is \[64,96\], .* is \[64,32\]", base(narrow, "narrow"))
    refused('another model: it adapts "model.layers.1', base(shallow, "shallow"))
    refused('"blk.1.attn_k.weight" is no linear layer', "shallow", adapter="a.gguf")
    refused(
        'its architecture is "llama", and this one\'s is "qwen2"', base(DECODERS["qwen2"], "qwen"), adapter="a.gguf"
    )


@pytest.mark.parametrize("changed", [1, 2], ids=["vectors", "matrices"])
@pytest.mark.parametrize("adapter", ["peft", "a.gguf"])
def test_another_checkpoint_of_the_same_shapes_is_refused_unless_overridden(adapter, changed):
    save(updates_for(LLAMA), base(), adapter)
    noise = np.random.default_rng(0).standard_normal
    size = {1: 0.002, 2: 0.01}[changed]
    tuned = {n: np.float32(t + size * noise(t.shape) * (t.ndim == changed)) for n, t in LLAMA.tensors().items()}
    write_safetensors(base(name="other") / "model.safetensors", tuned)
    refused("same shapes, but other weights.*--ignore-setting adapter_base", "other", adapter=adapter)
    package.load_model("other", adapter=adapter, ignored_settings="adapter_base")


def test_the_same_model_at_other_bits_is_accepted_both_ways():
    wide = LLAMA.with_config(hidden_size=256, intermediate_size=256, num_hidden_layers=1)
    updates = updates_for(wide, size=0.01)
    forms = [base(wide), "bf16", "twice.gguf", "dequantized"]
    for name in ("q2_k", "q3_k", "q4_0", "q4_k_m", "q5_1", "q8_0", "iq4_nl"):
        package.convert_model("base", f"{name}.gguf", quantize=name)
        forms.append(f"{name}.gguf")
    package.convert_model("base", "bf16", dtype="bf16")
    package.convert_model("q4_0.gguf", "dequantized")
    package.convert_model("dequantized", "twice.gguf", quantize="q8_0")
    for trained_on in ("base", "q4_0.gguf"):
        save(updates, trained_on, "a.gguf")
        for form in forms:
            assert any("#lora_a" in param.name for param in package.load_model(form, adapter="a.gguf").params())


def test_a_model_that_has_the_adapter_merged_does_not_take_it_again():
    package.convert_model(base(), "merged", adapter=save(updates_for(LLAMA, size=1e-3), "base", "peft"))
    refused("already has this adapter merged", "merged")


ONES = np.ones((RANK, 64), np.float32)


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"use_dora": True}, {}, "use_dora.*DoRA"),
        ({"lora_bias": True}, {}, "lora_bias"),
        ({"peft_type": "IA3"}, {}, "peft_type"),
        ({"init_lora_weights": "pissa"}, {}, "changes the base model"),
        ({"trainable_token_indices": [1]}, {}, "updates of embeddings"),
        ({"use_novelty": True}, {}, 'does not know the setting "use_novelty"'),
        ({"r": 8}, {}, "the rank 8, but it has 4"),
        ({"alpha_pattern": {"(": 2}}, {}, "regular expression"),
        ({}, {"model.embed_tokens.lora_embedding_A": ONES}, "updates of embeddings"),
        ({}, {"lm_head.lora_A.weight": ONES}, "lacks its B"),
        ({}, {f"{QUERY}.lora_magnitude_vector": ONES}, "other kinds of LoRA"),
        ({}, {"score.weight": ONES}, 'replaces "score.weight"'),
        ({}, {"model.norm.weight": ONES}, r'its "norm.weight" is \[4,64\]'),
        ({}, {"x.lora_A.weight": ONES * np.inf}, "not finite"),
    ],
)
def test_what_cotan_lacks_is_refused_by_name(settings, tensors, message):
    write_peft(Path("peft"), updates_for(LLAMA), tensors, **settings)
    refused(message, base())


def test_what_is_no_adapter_is_named():
    package.convert_model(base(), "base.gguf")
    refused("there is no such adapter")
    refused("has no adapter_config.json", adapter="base")
    refused("base.gguf: it is no adapter", adapter="base.gguf")
    weights = write_peft(Path("peft"), updates_for(LLAMA)) / "adapter_model.safetensors"
    refused("name this file's folder", adapter=weights)
    refused("name its base model", "peft", adapter=None)
    weights.rename("peft/adapter_model.bin")
    refused("pickle")


# Merging


@pytest.mark.parametrize("source", ["base", "q4_0.gguf"])
@pytest.mark.parametrize("output", ["merged", "merged.gguf", "merged.onnx"])
def test_a_small_update_survives_merging(source, output):
    package.convert_model(base(BF16), "q4_0.gguf", quantize="q4_0")
    save(updates_for(BF16, size=3e-4), source, "peft")
    remarks = package.convert_model(source, output, adapter="peft")
    assert re.search("14 matrices .* are stored in f32, which holds it", remarks[0])
    package.convert_model(source, "plain" + Path(output).suffix)  # which rounds the other tensors alike
    change = logits_of(source, adapter="peft") - logits_of(source)
    if output == "merged":
        assert json.loads(Path("merged/config.json").read_text())["dtype"] == "float32"
    if (source, output) == ("q4_0.gguf", "merged"):  # `plain` has its matrices in f16
        package.convert_model(source, "plain", dtype="f32")
        package.convert_model(source, output, adapter="peft", dtype="f32")
    assert_close(logits_of(output) - logits_of("plain" + Path(output).suffix), change, 0.05)


def test_a_type_that_was_asked_for_is_obeyed_and_its_cost_is_told():
    package.convert_model(base(), "q4_0.gguf", quantize="q4_0")
    save(updates_for(LLAMA, size=1e-3), "base", "peft")
    (remark,) = package.convert_model("q4_0.gguf", "a.gguf", adapter="peft", quantize="q4_0")
    assert int(re.match(r"In q4_0 the matrices keep about (\d+)% of the update", remark)[1]) < 30
    assert {t.tensor_type.name for t in gguf.GGUFReader("a.gguf").tensors if "attn_q" in t.name} == {"Q4_0"}


def test_the_command_merges_into_an_onnx_file_that_onnx_runtime_runs(cotan):
    package.convert_model(base(), "base.onnx")
    save(updates_for(LLAMA), "base", "a.gguf")
    cotan("convert", "base.onnx", "merged.onnx", "--adapter", "a.gguf")
    assert len(onnx.load("merged.onnx").graph.node) == len(onnx.load("base.onnx").graph.node)
    logits = onnxruntime.InferenceSession("merged.onnx").run(["logits"], with_empty_past())[0]
    assert_close(logits, logits_of("base", adapter="a.gguf"))

    def reply(*model):
        return json.loads(cotan("generate", *model, "hello", "--max-tokens", 8, "--json").stdout)["tokens"]

    assert reply("merged.onnx") == reply("base", "--adapter", "a.gguf") != reply("base")


REAL_LLAMA3 = LLAMA.with_config(rope_theta=5e5, rope_scaling=LLAMA3 | {ORIGINAL: 8192})
FOLDERS = [*FAMILIES, "llama-linear", "qwen2-window", "qwen2-yarn", "gemma3-parameters", "phi3-partial"]


@pytest.mark.parametrize("case", [*(DECODERS[name] for name in FOLDERS), REAL_LLAMA3], ids=[*FOLDERS, "llama-3"])
def test_a_gguf_file_becomes_a_folder_with_its_logits_and_its_text(case):
    package.convert_model(base(case), "a.gguf", dtype="f32")
    package.convert_model("a.gguf", "again")
    assert_close(logits_of("again"), logits_of("base"))
    models = [package.load_language_model(path) for path in ("a.gguf", "again")]
    assert len({(m.tokenizer.chat_template, frozenset(m.end_tokens)) for m in models}) == 1


@pytest.mark.parametrize("make", tiny_tokenizers.DECODERS, ids=lambda make: make.__name__)
def test_the_tokenizer_of_such_a_folder_is_the_original_to_tokenizers(make):
    original = make()
    write_folder(LLAMA.with_config(vocab_size=original.get_vocab_size(), num_hidden_layers=1), Path("base"))
    original.save("base/tokenizer.json")
    package.convert_model("base", "a.gguf")
    package.convert_model("a.gguf", "again")
    written, text = tokenizers.Tokenizer.from_file("again/tokenizer.json"), tiny_tokenizers.text_in_many_scripts(300)
    tokens = original.encode(text).ids
    assert written.encode(text).ids == package.load_tokenizer("again").encode(text) == tokens
    assert written.decode(tokens) == original.decode(tokens)


def test_a_folder_keeps_its_other_files_and_the_tensors_that_cotan_does_not_read():
    package.convert_model(base(DECODERS["gemma3-with-vision"]), "again")
    before, after = (safetensors.numpy.load_file(f"{name}/model.safetensors") for name in ("base", "again"))
    assert before.keys() == after.keys()
    assert Path("again/tokenizer.json").read_bytes() == Path("base/tokenizer.json").read_bytes()


def test_an_output_replaces_only_an_earlier_one_of_its_kind():
    package.convert_model(base(), "base.gguf")
    pipeline, updates = package.load_pipeline("base"), updates_for(LLAMA)
    for _ in range(2):
        save(updates, "base", "peft/")
        save(updates, "base", "a.gguf")
        package.convert_model("base", "merged")
    Path("notes").write_text("mine")
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    for path, message in {
        "base": "base model's folder",
        "merged": "no part of an adapter",
        "notes": "replace this file",
    }.items():
        with pytest.raises(package.Error, match=message):
            package.check_saving_adapter(pipeline, path)
    for path, message in {
        "base.gguf": "file of another kind",
        "no/peft": "cannot write",
        "a.onnx": "or a folder",
    }.items():
        with pytest.raises(package.Error, match=message):
            save(updates, "base", path)
    for path, message in {
        "base": "over itself",
        "peft": "no part of a model",
        "a.gguf": "would replace",
        ".": "holds",
    }.items():
        with pytest.raises(package.Error, match=message):
            package.convert_model("base", path)
    assert before == {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    Path("merged/README.md").write_text("mine")
    with pytest.raises(package.Error, match=r"README\.md"):
        package.convert_model("base", "merged")
