"""A folder that is broken, or that needs something that cotan lacks, is refused at load, with the cause."""

import json
import os

import cotan
import numpy as np
import pytest
from tiny_models import CASES, GEMMA2, GEMMA3, GPT2, LLAMA, LLAMA3, MISTRAL, PHI3, QWEN2, longrope, plain_tokens
from tiny_models import write_folder as write

BAD, UNSUPPORTED = cotan.ErrorKind.BadFile, cotan.ErrorKind.Unsupported
SHARDED = LLAMA.but(shards=2)
SECOND_SHARD, INDEX = "model-00002-of-00002.safetensors", "model.safetensors.index.json"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


def logits(folder, **options):
    return np.asarray(cotan.load_model(folder, **options).run_on("cpu", plain_tokens("test"))[0])


def assert_refused(path, message, kind=BAD):
    with pytest.raises(cotan.Error, match=message) as caught:
        cotan.load_model(path)
    assert caught.value.kind == kind
    assert str(path) in str(caught.value)


def with_other_config(case, folder, settings):
    """The tensors stay those of the case."""
    (write(case, folder) / "config.json").write_text(json.dumps(case.config | settings))
    return folder


@pytest.mark.parametrize(
    ("case", "settings", "message"),
    [
        (LLAMA, {"model_type": "mixtral"}, '"model_type" is "mixtral".*llama'),
        (LLAMA, {"hidden_act": "xielu"}, '"hidden_act" is "xielu"'),
        (LLAMA, {"logit_scale": 0.5, "num_experts": 4}, r'"logit_scale" \(0.5\), "num_experts".*--ignore-setting'),
        (LLAMA, {"sliding_window": 4}, '"sliding_window"'),
        (LLAMA, {"partial_rotary_factor": 0.5}, '"partial_rotary_factor" is 0.5'),
        (LLAMA, {"rope_interleaved": True}, '"rope_interleaved" is true'),
        (LLAMA, {"rope_scaling": {"type": "mrope"}}, '"rope_scaling.type" is "mrope"'),
        (LLAMA, {"rope_scaling": LLAMA3 | {"alpha": 2}}, '"rope_scaling.alpha"'),
        (LLAMA, {"rope_scaling": LLAMA3, "rope_parameters": {"rope_theta": 9}}, '"rope_parameters"'),
        (LLAMA, {"is_causal": False}, '"is_causal" is false'),
        (LLAMA, {"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        (LLAMA, {"quantization_config": {"quant_method": "gptq", "bits": 4}}, '"gptq".*GGUF'),
        (LLAMA, {"quantization_config": {"load_in_8bit": True}}, "load_in_8bit"),
        (LLAMA, {"num_hidden_layers": 10**9}, "the limit is 4096"),
        (MISTRAL, {"layer_types": ["full_attention", "linear_attention"]}, 'lacks "linear_attention"'),
        (GEMMA3, {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        (GEMMA3, {"attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        (GPT2, {"add_cross_attention": True}, "add_cross_attention"),
        (GPT2, {"pruned_heads": {"0": [1]}}, "pruned_heads"),
    ],
)
def test_what_cotan_lacks_is_refused_by_name(case, settings, message, tmp_path):
    assert_refused(with_other_config(case, tmp_path, settings), message, UNSUPPORTED)


@pytest.mark.parametrize(
    ("case", "settings", "message"),
    [
        (LLAMA, {"model_type": None}, '"model_type" is missing'),
        (LLAMA, {"hidden_size": "64"}, '"hidden_size" must be a whole number .* but is "64"'),
        (LLAMA, {"num_attention_heads": 0}, '"num_attention_heads" must be'),
        (LLAMA, {"vocab_size": 2**70}, '"vocab_size" must be'),
        (LLAMA, {"rms_norm_eps": -1}, '"rms_norm_eps" must be a number above 0'),
        (LLAMA, {"attention_dropout": 1}, '"attention_dropout" must be'),
        (LLAMA, {"eos_token_id": [1, "2"]}, '"eos_token_id.1" must be'),
        (LLAMA, {"rope_scaling": 2}, '"rope_scaling" must be an object'),
        (LLAMA, {"rope_scaling": {"type": "linear"}}, '"rope_scaling.factor" is missing'),
        (LLAMA, {"rope_scaling": LLAMA3 | {"high_freq_factor": 1}}, "must exceed"),
        (LLAMA, {"num_key_value_heads": 3}, "4 query heads do not divide among 3"),
        (LLAMA, {"head_dim": 15}, "cannot turn 15 elements"),
        (PHI3, {"rope_scaling": longrope(7, type="longrope")}, "must list 8 numbers, but has 7"),
        (PHI3, {"rope_scaling": longrope(8, type="longrope", long_factor=[0] * 8)}, "must be positive"),
        (QWEN2, {"layer_types": ["full_attention"]}, "lists 1 layers, but there are 2"),
        (QWEN2, {"layer_types": ["sliding_attention"] * 2}, '"sliding_window" is off'),
        (GPT2, {"vocab_size": 1}, r'wte.weight" is \[1,64\], but it is \[288,64\]'),
        (LLAMA, {"intermediate_size": 128}, r'gate_proj.weight" is \[128,64\], but it is \[96,64\]'),
        (LLAMA, {"num_attention_heads": 2**30, "head_dim": 2**30}, "q_proj.weight"),
        (LLAMA, {"num_hidden_layers": 3}, 'needs the tensor "model.layers.2.input_layernorm.weight"'),
        (LLAMA, {"num_hidden_layers": 1}, 'no place for the tensor "model.layers.1.*8 more'),
        (LLAMA, {"attention_bias": True}, 'needs the tensor ".*q_proj.bias"'),
        (CASES["llama-biases"], {"mlp_bias": False}, 'no place for the tensor ".*down_proj.bias"'),
        (GEMMA2, {"tie_word_embeddings": False}, 'needs the tensor "lm_head.weight"'),
        (LLAMA.but(leftovers=lambda _: {"model.norm.weight": np.ones(64, np.int8)}), {}, "must hold floats"),
    ],
)
def test_a_configuration_that_is_wrong_or_contradicts_its_tensors_is_refused(case, settings, message, tmp_path):
    assert_refused(with_other_config(case, tmp_path, settings), message)


# Keys that published models have beside those that the tiny ones do.
FULL_DUMP = {"pruned_heads": {}, "is_decoder": False, "add_cross_attention": False, "top_k": 50, "torchscript": False}
PUBLISHED_KEYS = {
    "llama": {"is_llama_config": True, "rope_interleaved": False, "pretraining_tp": 2, "max_sequence_length": 2048},
    "mistral": {"unsloth_version": "2024.9", "head_dim": None} | FULL_DUMP,
    "qwen2": {"use_mrope": False, "sliding_window": None, "rope_scaling": {}},
    "qwen3": {"max_window_layers": 28, "use_sliding_window": False, "sliding_window": None, "dtype": "bfloat16"},
    "gemma2": {"cache_implementation": "hybrid", "hidden_act": "gelu_pytorch_tanh", "sliding_window_size": 4096},
    "gemma3": {"_sliding_window_pattern": 6, "attn_logit_softcapping": None, "use_bidirectional_attention": False},
    "phi3": {"attention_bias": False, "lm_head_bias": False, "full_attn_mod": 1, "interpolate_factor": 1},
    "gpt2": {"_num_labels": 1, "n_special": 0, "summary_type": "cls_index", "task_specific_params": {"a": {"b": 1}}},
}


@pytest.mark.parametrize("name", PUBLISHED_KEYS)
def test_settings_that_make_no_difference_pass_and_no_code_is_run(name, tmp_path):
    expected = logits(write(name, tmp_path))
    (tmp_path / "own.py").write_text("raise SystemExit('it ran')")
    common = {"auto_map": {"AutoConfig": "own.Config"}, "transformers.js_config": {"a": 1}, "anything": None}
    np.testing.assert_array_equal(
        logits(with_other_config(CASES[name], tmp_path, common | PUBLISHED_KEYS[name])), expected
    )


def test_a_user_can_vouch_for_a_setting(tmp_path):
    expected = logits(write("llama", tmp_path))
    with_other_config(LLAMA, tmp_path, {"trained_on": "cats", "rope_scaling": {"note": 1}})
    np.testing.assert_array_equal(logits(tmp_path, ignored_settings=["trained_on", "rope_scaling.note"]), expected)
    with pytest.raises(cotan.Error, match='setting "rope_scaling.note"'):
        logits(tmp_path, ignored_settings="trained_on")


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("config.json", None, "no config.json"),
        ("config.json", b'{"model_type": "llama",', "not JSON.*line 1"),
        ("config.json", b"[" * 100_000 + b"]" * 100_000, "nested deeper than the limit of 32"),
        ("config.json", b"7", "not a JSON object"),
        ("config.json", LFS_POINTER, "Git LFS pointer"),
        (INDEX, None, "neither model.safetensors nor"),
        (INDEX, b'{"weight_map": {}}', "lists no tensors"),
        (INDEX, b'{"weight_map": {"a": 1}}', '"weight_map.a" must be a text'),
        (INDEX, b'{"weight_map": {"a": "%s"}}' % SECOND_SHARD.encode(), 'lacks the tensor "a"'),
        (SECOND_SHARD, None, f'a shard is missing.*"{SECOND_SHARD}"'),
        (SECOND_SHARD, LFS_POINTER, f"{SECOND_SHARD}: .*Git LFS pointer"),
        (SECOND_SHARD, b"", "an empty file"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_broken_or_missing_file_is_named(name, contents, message, tmp_path):
    file = write(SHARDED, tmp_path) / name
    file.unlink() if contents is None else file.write_bytes(contents)
    assert_refused(tmp_path, message)


def test_a_download_that_was_cut_short_is_refused(tmp_path):
    os.truncate(write(SHARDED, tmp_path) / SECOND_SHARD, 10_000)
    assert_refused(tmp_path, f"{SECOND_SHARD}: .*truncated")


@pytest.mark.parametrize("name", ["../outside", "{parent}/outside", "link"])
def test_a_shard_cannot_lie_outside_the_folder(name, tmp_path):
    folder = write(SHARDED, tmp_path / "model")
    (folder / SECOND_SHARD).rename(tmp_path / "outside")
    (folder / "link").symlink_to(tmp_path / "outside")
    (folder / INDEX).write_text((folder / INDEX).read_text().replace(SECOND_SHARD, name.format(parent=tmp_path)))
    assert_refused(folder, "lies outside the model's folder")


@pytest.mark.parametrize("map_files", [False, True])
def test_a_snapshot_of_links_into_the_hubs_cache_opens(map_files, tmp_path):
    blobs, snapshot = write(SHARDED, tmp_path / "blobs"), tmp_path / "snapshots/main"
    snapshot.mkdir(parents=True)
    for number, file in enumerate(list(blobs.iterdir())):
        (snapshot / file.name).symlink_to(f"../../blobs/{number}")
        file.rename(blobs / str(number))
    np.testing.assert_array_equal(logits(snapshot, map_files=map_files), logits(write(LLAMA, tmp_path / "plain")))


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "modules.json", "model.safetensors"])
def test_a_link_that_leads_nowhere_is_no_missing_file(name, tmp_path):
    (write(LLAMA, tmp_path) / name).unlink(missing_ok=True)
    (tmp_path / name).symlink_to("../../blobs/0")
    assert_refused(tmp_path, f"{name}: it is a link to ../../blobs/0, which is not there")


def test_the_family_is_known_without_the_weights(tmp_path):
    (with_other_config(QWEN2, tmp_path, {"trained_on": "cats"}) / "model.safetensors").unlink()
    assert cotan.model_family(tmp_path) == "qwen2"


def test_a_model_outlives_its_files(tmp_path):
    expected, model = logits(write(LLAMA, tmp_path)), cotan.load_model(tmp_path)
    os.truncate(tmp_path / "model.safetensors", 0)
    np.testing.assert_array_equal(model.run_on("cpu", plain_tokens("test"))[0], expected)


def test_what_is_not_a_whole_model_is_told_apart(tmp_path):
    write(LLAMA, tmp_path)
    assert_refused(tmp_path / "model.safetensors", "only a part of a model; name its folder")
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    assert_refused(tmp_path, "pytorch_model.bin.*only safetensors", UNSUPPORTED)
    (tmp_path / "config.json").rename(tmp_path / "adapter_config.json")
    assert_refused(tmp_path, "holds an adapter", UNSUPPORTED)
