"""Writes the first inputs of each fuzz target into FOLDER/TARGET. Those for ONNX are the onnx package's node cases."""

import base64
import contextlib
import dataclasses
import itertools
import json
import sys
import tempfile
from pathlib import Path

import cotan
import gguf
import numpy as np
import onnx
import safetensors.numpy
from onnx.backend.test.loader import load_model_tests

sys.path.append(str(Path(__file__).parents[1] / "python"))
import classical_models
import onnx_decoders
import onnx_models
import picture_files
import test_chat_templates
import test_onnx_boundary
import test_onnx_classical
import test_tables
import tiny_models
import tiny_tokenizers

LARGEST = 8192  # bytes
ARRAYS = {
    "f32": np.arange(6, dtype=np.float32).reshape(2, 3),
    "f16": np.ones((), np.float16),
    "bool": np.array([True, False]),
    "empty": np.zeros((0, 3), np.int64),
}


def write_tensors(folders):
    arrays = ARRAYS | {"fortran": np.asfortranarray(np.ones((2, 3, 2))), "big": np.arange(3, dtype=">i4")}
    for version, (name, array) in enumerate(arrays.items()):
        with open(folders["npy"] / name, "wb") as file:
            np.lib.format.write_array(file, array, (version % 3 + 1, 0))
    words = np.array([["oak", ""], ["élm", "🌳"]])
    for name, array in {"unicode": words, "fortran": words.T.astype(">U3"), "bytes": np.char.encode(words)}.items():
        np.save(folders["strings"] / name, array)
    np.savez(folders["npz"] / "stored", **arrays)
    np.savez_compressed(folders["npz"] / "deflated", **arrays)
    safetensors.numpy.save_file(ARRAYS, folders["safetensors"] / "all", {"key": "value"})


def write_gguf(folder):
    kinds = ["F32", "F16", "BF16", "I64", *cotan.BlockFormat.__members__]
    for alignment, kind in zip(itertools.cycle([None, 8, 64]), kinds):
        stored = gguf.GGMLQuantizationType[kind]
        writer = gguf.GGUFWriter(folder / kind, "llama")
        if alignment:
            writer.add_custom_alignment(alignment)
        writer.add_uint16("split.count", 0)
        writer.add_float64("real", 0.5)
        writer.add_bool("flag", True)
        writer.add_array("texts", ["a", "\u00e9\n"])
        writer.add_array("lists", [[1, 2], [[0.5]]])
        block = np.arange(gguf.GGML_QUANT_SIZES[stored][1], dtype=np.uint8)
        writer.add_tensor("rows", np.stack([block, block]), raw_dtype=stored)
        writer.add_tensor("vector", np.ones(3, np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


def write_decoders(folder, gguf_folder):
    """The tiny decoders, made smaller still. Their heads keep their size, on which some settings depend."""
    sizes = {"vocab_size": 4, "hidden_size": 4, "intermediate_size": 1, "num_attention_heads": 1, "head_dim": 16}
    sizes |= {"num_key_value_heads": 1, "num_hidden_layers": 2, "pad_token_id": 0, "layer_types": None}
    for name, case in tiny_models.DECODERS.items():
        if "n_embd" in case.config:
            case = case.with_config(vocab_size=4, n_embd=4, n_positions=4)
        elif "text_config" in case.config:
            case = case.with_config(text_config=case.config["text_config"] | sizes)
        elif case.config["model_type"] in ("qwen2", "phi3"):  # in GGUF their heads divide the width
            case = case.with_config(**sizes | {"hidden_size": 16, "num_hidden_layers": 1})
        else:
            case = case.with_config(**sizes).but(shapes=tiny_models.llama_shapes)
        with tempfile.TemporaryDirectory() as scratch:
            shard = tiny_models.write_folder(case.but(dtype="F16", shards=1), Path(scratch)) / "model.safetensors"
            index = {"weight_map": {next(iter(case.tensors())): "shard"}}
            texts = [json.dumps(each).encode() for each in (case.config, index)]
            (folder / name).write_bytes(b"\0".join([*texts, shard.read_bytes()]))
            with contextlib.suppress(cotan.Error):  # GGUF cannot hold them all
                cotan.convert_model(scratch, Path(scratch, "model.gguf"))
                (gguf_folder / name).write_bytes(Path(scratch, "model.gguf").read_bytes())


def write_adapters(folder):
    sizes = {"vocab_size": 4, "hidden_size": 16, "intermediate_size": 1, "num_hidden_layers": 1}
    case = tiny_models.LLAMA.with_config(**sizes, num_attention_heads=2, tie_word_embeddings=True)
    ones = {name: np.ones_like(values) for name, values in case.tensors().items()}
    updates = {"model.layers.0.self_attn.q_proj.weight": (np.ones((2, 16), np.float32), np.ones((16, 2), np.float32))}
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        tiny_models.write_safetensors(tiny_models.write_folder(case, scratch / "base") / "model.safetensors", ones)
        base = cotan.load_pipeline(scratch / "base")
        cotan.save_adapter(cotan.LoraAdapter(updates, alpha=4), base, scratch / "a.gguf")
        (folder / "gguf").write_bytes((scratch / "a.gguf").read_bytes())
        trained = {name: ones[name] for name in ("model.norm.weight", "model.embed_tokens.weight")}
        cotan.save_adapter(cotan.LoraAdapter(updates, alpha=4, trained=trained), base, scratch / "peft")
        config = json.loads((scratch / "peft/adapter_config.json").read_text())
        config |= {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {r"0\..*": 1}}
        tensors = (scratch / "peft/adapter_model.safetensors").read_bytes()
        (folder / "peft").write_bytes(json.dumps(config).encode() + b"\0" + tensors)


def write_tokenizers(folder):
    """The tiny tokenizers' stages, on a vocabulary of a few pieces."""
    pieces = ["<unk>", "<s>", "</s>", "[UNK]", "a", "b", "ab", "##b", "▁", "Ġ", "<0xC3>", "<0xA9>"]
    for name, make in tiny_tokenizers.FAMILIES.items():
        file = json.loads(make().to_str())
        model = file["model"]
        model["vocab"] = {piece: token for token, piece in enumerate(pieces)}
        if model["type"] == "Unigram":
            model["vocab"] = [[piece, -1.5] for piece in pieces]
            rules = base64.b64encode(tiny_tokenizers.character_map({"b": "a"}))
            file["normalizer"]["normalizers"][0]["precompiled_charsmap"] = rules.decode()
        if model["type"] == "BPE":
            model["merges"] = [["a", "##b" if model["continuing_subword_prefix"] else "b"]]
        for token, added in enumerate(file["added_tokens"], len(pieces)):
            added["id"] = token
        (folder / name).write_text(json.dumps(file, ensure_ascii=False) + "\0ab é <s>", encoding="utf-8")

    keys = {"tokens": pieces, "scores": np.zeros(len(pieces), np.float32), "merges": ["a b"], "pre": "qwen2"}
    keys |= {"token_type": np.int32([2, 3, 3, 4] + [1] * 8), "bos_token_id": 1, "seperator_token_id": 2}
    keys["unknown_token_id"] = 0
    for model in ["gpt2", "llama", "bert", "t5"]:
        metadata = {f"tokenizer.ggml.{key}": value for key, value in (keys | {"model": model}).items()}
        (folder / f"gguf-{model}").write_bytes(cotan.to_gguf({}, metadata=metadata))


def write_templates(folder):
    start = "{% set text = messages[1].content %}{% set numbers = [3, 1, 2] %}"
    sources = [*test_chat_templates.EXPRESSIONS, *test_chat_templates.TEMPLATES, *test_chat_templates.CHATS.values()]
    for index, source in enumerate(sources):
        (folder / str(index)).write_text(start + source, encoding="utf-8")


def write_tables(folder):
    chat = {"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}]}], "a": "1,5", "n": -2.5e3}
    files = [("csv", text.replace("review", "a").encode()) for text in test_tables.SAVED.values()]
    files += [("jsonl", (json.dumps(chat) + "\n").encode() * 2), ("txt", "a\tb\n\u00e9\t1\n".encode("utf-16"))]
    files += [("md", "A line \u00e9.\r\n".encode() * 400)]
    for index, (extension, contents) in enumerate(files):
        (folder / str(index)).write_bytes(f"{extension}\n".encode() + contents)


def write_onnx_decoders(folder):
    for name, spelling in onnx_decoders.JOINED.items():
        model = onnx_decoders.Writer(dataclasses.replace(spelling, weights="int4")).model()
        (folder / name).write_bytes(model.SerializeToString())


def write_pictures(folder):
    for name, data in picture_files.of_every_kind().items():
        (folder / name).write_bytes(data)
    for name, (config, _) in picture_files.PROCESSORS.items():
        (folder / name).write_text(json.dumps(config))


def write_checkpoints(folder):
    model = cotan.Func("layer", lambda g: g.input("x", ["batch", 2]) * g.param("w", np.zeros(2, np.float32)))
    trainer = cotan.Trainer(model, cotan.mse_loss("y"), cotan.AdamW(), device="reference")
    batch = dict.fromkeys("xy", np.ones((4, 2), np.float32))
    trainer.step(batch)
    trainer.save_checkpoint(folder / "stepped")
    trainer.fit(batch, batch=2)
    trainer.save_checkpoint(folder / "fitted")


def with_small_inputs_stored(case):
    """So that the fuzzer can change the axes, sizes and indices that a case feeds."""
    model, (inputs, _) = case.model, case.data_sets[0]
    for index, info in list(enumerate(model.graph.input))[::-1]:
        if info.type.HasField("tensor_type"):
            value = inputs[index]
            tensor = value if isinstance(value, onnx.TensorProto) else onnx.numpy_helper.from_array(np.asarray(value))
            if index > 0 and (tensor.data_type == onnx.TensorProto.INT64 or len(tensor.dims) <= 1):
                tensor.name = info.name
                model.graph.initializer.append(tensor)
                del model.graph.input[index]
    for output in model.graph.output:
        output.ClearField("type")
    return model.SerializeToString()


def write_descriptions(folder):
    columns = [{"name": "price", "mean": -1.5, "deviation": 2e3}]
    inputs = {"max_length": 8, "lowers_case": True, "text_columns": ["a", "b"], "number_columns": columns}
    labels = {"objective": "classes", "labels": ["é", '"'], "multi_label": False, "targets": columns}
    for name, contents in {"inputs": inputs, "labels": labels}.items():
        (folder / name).write_text(json.dumps({"version": 1} | contents))


def write_models(folders):
    x = classical_models.grid_rows(2)
    trees = classical_models.random_trees("class", 3, count=2, depth=2, modes=classical_models.MODES)
    classifier = classical_models.one_node("TreeEnsembleClassifier", x, "l y", classlabels_strings=[*"abc"], **trees)
    machine = test_onnx_classical.machine(3, kernel_type="RBF", prob_a=[1.0] * 3, prob_b=[0.5] * 3)
    own = {"trees": classifier, "svm": classical_models.one_node("SVMClassifier", x, "l y", **machine)}
    for name, model in (own | {"zipmap": test_onnx_boundary.CLASSIFIER}).items():
        for folder in folders:
            (folder / name).write_bytes(model.SerializeToString())
    for case in load_model_tests(kind="node"):
        if "expanded" not in case.name and len(data := with_small_inputs_stored(case)) <= LARGEST:
            for folder in folders:
                (folder / case.name).write_bytes(data)


def write_narrow_tensors(folders):
    """Each type of 8 bits or fewer, in rows of whole bytes and not, as raw data and in integer fields."""
    for element, columns in itertools.product(
        range(onnx.TensorProto.FLOAT8E4M3FN, onnx.TensorProto.FLOAT6E3M2 + 1), [4, 5]
    ):
        ones = np.ones((5, columns), onnx.helper.tensor_dtype_to_np_dtype(element))
        model = onnx_models.make_model(
            "a = Cast<to = 1>(raw) b = Cast<to = 1>(fields)", "", "a, b", stored={"raw": ones}
        )
        model.graph.initializer.append(onnx.helper.make_tensor("fields", element, ones.shape, ones.astype(float)))
        for folder in folders:
            (folder / f"narrow_{element}_{columns}").write_bytes(model.SerializeToString())


if __name__ == "__main__":
    targets = ["npy", "npz", "strings", "safetensors", "gguf", "checkpoint", "onnx", "compile"]
    targets += ["picture", "folder", "decoder", "description", "onnx_decoder", "adapter", "table", "tokenizer", "chat"]
    folders = {name: Path(sys.argv[1], name) for name in targets}
    for folder in folders.values():
        folder.mkdir(parents=True, exist_ok=True)
    write_tensors(folders)
    write_gguf(folders["gguf"])
    write_decoders(folders["folder"], folders["decoder"])
    write_adapters(folders["adapter"])
    write_tokenizers(folders["tokenizer"])
    write_templates(folders["chat"])
    write_tables(folders["table"])
    write_onnx_decoders(folders["onnx_decoder"])
    write_descriptions(folders["description"])
    write_pictures(folders["picture"])
    write_checkpoints(folders["checkpoint"])
    write_models([folders["onnx"], folders["compile"]])
    write_narrow_tensors([folders["onnx"], folders["compile"]])
