"""Writes a language model with the shape of Llama-3.2-1B and seeded weights, in a few seconds.

python bench/seeded_model.py q4_k_m llama1b.gguf

Its blocks are drawn, not quantized. Each tensor has the type that llama-quantize would give it, and the `genai` form is
a folder with the graph that ONNX Runtime GenAI's builder writes for int4 on the CPU. What it says is noise.
"""

import argparse
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

LAYERS, WIDTH, HIDDEN, HEADS, KEY_HEADS, HEAD_SIZE = 16, 2048, 8192, 32, 8, 64
VOCABULARY, CONTEXT, ROTARY_BASE, EPSILON = 128256, 8192, 500000.0, 1e-5
END_TOKEN, END_TEXT = VOCABULARY - 1, "<|end|>"
GGUF_FORMS = ["q4_0", "q4_k_m", "q8_0", "f16", "bf16"]
WEIGHT_SIZE = 0.02
RUN_BLOCKS = 4099  # a tensor repeats so many; a prime, so that its rows differ
GROUP = 32

# For each type: the root mean square of a random block whose scale is 1, and its f16 fields as multiples of the scale,
# by their offsets. Q4_K's second field centres the weights.
BLOCKS: dict[str, tuple[float, dict[int, float]]] = {
    "Q4_0": (4.6, {0: 1}),
    "Q8_0": (74, {0: 1}),
    "Q4_K": (258, {0: 1, 2: 7.5}),
    "Q6_K": (1370, {208: 1}),
}
MATRICES = {
    "attn_q": (WIDTH, WIDTH),
    "attn_k": (KEY_HEADS * HEAD_SIZE, WIDTH),
    "attn_v": (KEY_HEADS * HEAD_SIZE, WIDTH),
    "attn_output": (WIDTH, WIDTH),
    "ffn_gate": (HIDDEN, WIDTH),
    "ffn_up": (HIDDEN, WIDTH),
    "ffn_down": (WIDTH, HIDDEN),
}


def vocabulary() -> tuple[list[str], list[str]]:
    """The tokens and merges of a byte-level BPE: every byte, every pair, and triples to fill it."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    letters = [chr(code) for code in [*printable, *range(256, 512 - len(printable))]]
    pairs = list(itertools.product(letters, letters))
    triples = ((first + second, third) for first, second in pairs for third in letters)
    merges = pairs + list(itertools.islice(triples, END_TOKEN - len(letters) - len(pairs)))
    return [*letters, *map("".join, merges), END_TEXT], list(map(" ".join, merges))


def scales(random: np.random.Generator, code_size: float) -> np.ndarray:
    """They have either sign, which cancels any mean that the codes have."""
    return random.uniform(0.5, 1.5, RUN_BLOCKS) * random.choice([-1, 1], RUN_BLOCKS) * WEIGHT_SIZE / code_size


# GGUF


def stored_type(form: str, layer: int | None, matrix: str) -> str:
    """`layer` is None for the embedding, which is the head too."""
    if form not in ("q4_0", "q4_k_m"):
        return form.upper()
    if layer is None:
        return "Q6_K"
    if form == "q4_0":
        return "Q4_0"
    edge = LAYERS // 8
    is_favoured = not edge <= layer < LAYERS - edge or (layer - edge) % 3 == 2
    return "Q6_K" if is_favoured and matrix in ("attn_v", "ffn_down") else "Q4_K"


def gguf_tensors(form: str) -> Iterator[tuple[str, tuple[int, ...], str]]:
    yield "token_embd", (VOCABULARY, WIDTH), stored_type(form, None, "")
    yield "output_norm", (WIDTH,), "F32"
    for layer in range(LAYERS):
        for norm in ("attn_norm", "ffn_norm"):
            yield f"blk.{layer}.{norm}", (WIDTH,), "F32"
        for matrix, shape in MATRICES.items():
            yield f"blk.{layer}.{matrix}", shape, stored_type(form, layer, matrix)


def run_of_bytes(random: np.random.Generator, kind: Any) -> np.ndarray:
    import gguf

    if kind.name == "F32":
        return np.ones(WIDTH, np.float32).view(np.uint8)
    if kind.name not in BLOCKS:
        weights = random.normal(0, WEIGHT_SIZE, RUN_BLOCKS * 31).astype(np.float32)
        return np.asarray(gguf.quantize(weights, kind)).view(np.uint8)
    code_size, fields = BLOCKS[kind.name]
    blocks = random.integers(0, 256, (RUN_BLOCKS, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    drawn = scales(random, code_size)
    for offset, multiple in fields.items():
        blocks[:, offset : offset + 2] = (drawn * multiple).astype(np.float16)[:, None].view(np.uint8)
    return blocks


def write_gguf(form: str, path: Path) -> None:
    import gguf

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(LAYERS)
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KEY_HEADS)
    writer.add_rope_dimension_count(HEAD_SIZE)
    writer.add_rope_freq_base(ROTARY_BASE)
    writer.add_layer_norm_rms_eps(EPSILON)
    writer.add_vocab_size(VOCABULARY)
    tokens, merges = vocabulary()
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.NORMAL] * END_TOKEN + [gguf.TokenType.CONTROL])
    writer.add_token_merges(merges)
    writer.add_bos_token_id(END_TOKEN)
    writer.add_eos_token_id(END_TOKEN)
    writer.add_add_bos_token(False)

    contents = []
    for name, shape, type_name in gguf_tensors(form):
        kind = gguf.GGMLQuantizationType[type_name]
        byte_shape = gguf.quant_shape_to_byte_shape(shape, kind)
        writer.add_tensor_info(f"{name}.weight", byte_shape, np.dtype(np.uint8), int(np.prod(byte_shape)), kind)
        contents.append((kind, byte_shape))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    random = np.random.default_rng(0)
    for kind, byte_shape in contents:
        writer.write_tensor_data(np.resize(run_of_bytes(random, kind), byte_shape))
    writer.close()


# ONNX Runtime GenAI


class GenaiGraph:
    """Its weights go to `data` as they are made."""

    def __init__(self, data: Any) -> None:
        self.data, self.random = data, np.random.default_rng(0)
        self.nodes: list[Any] = []
        self.stored: list[Any] = []

    def node(self, op: str, inputs: list[str], outputs: list[str] | None = None, /, **attributes: Any) -> str:
        from onnx import helper

        outputs = outputs or [f"{op}_{len(self.nodes)}"]
        self.nodes.append(helper.make_node(op, inputs, outputs, f"node_{len(self.nodes)}", **attributes))
        return outputs[0]

    def constant(self, value: Any) -> str:
        from onnx import numpy_helper

        return self.node("Constant", [], value=numpy_helper.from_array(np.array(value, np.int64)))

    def weight(self, array: np.ndarray) -> str:
        from onnx import TensorProto, helper

        element = helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = TensorProto(name=f"weight_{len(self.stored)}", data_type=element, dims=array.shape)
        tensor.data_location = TensorProto.EXTERNAL
        place = {"location": Path(self.data.name).name, "offset": self.data.tell(), "length": array.nbytes}
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        array.tofile(self.data)
        self.stored.append(tensor)
        return str(tensor.name)

    def matrix(self, rows: int, depth: int) -> list[str]:
        codes = self.random.integers(0, 256, RUN_BLOCKS * GROUP // 2, np.uint8)
        steps = scales(self.random, BLOCKS["Q4_0"][0]).astype(np.float32)
        groups = (rows, depth // GROUP)
        return [self.weight(np.resize(codes, (*groups, GROUP // 2))), self.weight(np.resize(steps, groups))]

    def product(self, x: str, rows: int, depth: int, matrix: list[str] | None = None, output: str = "") -> str:
        sizes = {"K": depth, "N": rows, "bits": 4, "block_size": GROUP, "accuracy_level": 4}
        inputs = [x, *(matrix or self.matrix(rows, depth))]
        return self.node("MatMulNBits", inputs, [output] if output else None, domain="com.microsoft", **sizes)

    def norm(self, x: str, branch: str = "") -> tuple[str, str]:
        """The norm of x + branch, and that sum."""
        gain, name = self.weight(np.ones(WIDTH, np.float32)), f"norm_{len(self.nodes)}"
        if not branch:
            return self.node("SimplifiedLayerNormalization", [x, gain], epsilon=EPSILON, axis=-1, stash_type=1), x
        outputs = [name, "", "", f"{name}_sum"]
        self.node(
            "SkipSimplifiedLayerNormalization", [x, branch, gain], outputs, domain="com.microsoft", epsilon=EPSILON
        )
        return name, outputs[3]

    def positions(self) -> list[str]:
        """What each layer's attention is told: the last place of each row, the longest row, and the rotations."""
        one = self.constant([1])
        last = self.node("Sub", [self.node("ReduceSum", ["attention_mask", one], keepdims=0), one])
        longest = self.node("Gather", [self.node("Shape", ["attention_mask"]), self.constant(1)], axis=0)
        angles = np.outer(np.arange(CONTEXT), ROTARY_BASE ** -(np.arange(0, HEAD_SIZE, 2) / HEAD_SIZE))
        tables = [self.weight(table(angles).astype(np.float32)) for table in (np.cos, np.sin)]
        return [self.node("Cast", [last], to=6), self.node("Cast", [longest], to=6), *tables]

    def attend(self, x: str, layer: int, positions: list[str]) -> str:
        packed = self.product(x, (HEADS + 2 * KEY_HEADS) * HEAD_SIZE, WIDTH)
        inputs = [packed, "", "", *cache_names("past_key_values", layer), *positions]
        outputs = [f"attention_{layer}", *cache_names("present", layer)]
        options = {"num_heads": HEADS, "kv_num_heads": KEY_HEADS, "scale": HEAD_SIZE**-0.5, "do_rotary": 1}
        return self.product(
            self.node("GroupQueryAttention", inputs, outputs, domain="com.microsoft", **options), WIDTH, WIDTH
        )

    def feed_forward(self, x: str) -> str:
        gate, up = self.product(x, HIDDEN, WIDTH), self.product(x, HIDDEN, WIDTH)
        silu = self.node("Mul", [gate, self.node("Sigmoid", [gate])])
        return self.product(self.node("Mul", [silu, up]), WIDTH, HIDDEN)

    def build(self) -> None:
        positions, head = self.positions(), self.matrix(VOCABULARY, WIDTH)
        table = self.node("Reshape", [head[0], self.constant([VOCABULARY, WIDTH // 2])])
        coding = {"bits": 4, "block_size": GROUP, "gather_axis": 0, "quantize_axis": 1}
        embedded = self.node("GatherBlockQuantized", [table, "input_ids", head[1]], domain="com.microsoft", **coding)
        normed, x = self.norm(embedded)
        for layer in range(LAYERS):
            normed, x = self.norm(x, self.attend(normed, layer, positions))
            normed, x = self.norm(x, self.feed_forward(normed))
        self.product(normed, VOCABULARY, WIDTH, head, "logits")


def cache_names(prefix: str, layer: int | str) -> list[str]:
    return [f"{prefix}.{layer}.key", f"{prefix}.{layer}.value"]


def write_onnx(path: Path) -> None:
    from onnx import TensorProto, helper

    with path.with_suffix(".onnx.data").open("wb") as data:
        built = GenaiGraph(data)
        built.build()
    declare = helper.make_tensor_value_info

    def caches(prefix: str, length: str) -> list[Any]:
        names = (name for layer in range(LAYERS) for name in cache_names(prefix, layer))
        return [declare(name, TensorProto.FLOAT, ["batch_size", KEY_HEADS, length, HEAD_SIZE]) for name in names]

    inputs = [
        declare("input_ids", TensorProto.INT64, ["batch_size", "sequence_length"]),
        declare("attention_mask", TensorProto.INT64, ["batch_size", "total_sequence_length"]),
        *caches("past_key_values", "past_sequence_length"),
    ]
    logits = declare("logits", TensorProto.FLOAT, ["batch_size", "sequence_length", VOCABULARY])
    outputs = [logits, *caches("present", "total_sequence_length")]
    graph = helper.make_graph(built.nodes, "llama", inputs, outputs, built.stored)
    opsets = [helper.make_opsetid("", 22), helper.make_opsetid("com.microsoft", 1)]
    path.write_bytes(helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString())


def genai_config() -> dict[str, Any]:
    past, present = cache_names("past_key_values", "%d"), cache_names("present", "%d")
    inputs = {"input_ids": "input_ids", "attention_mask": "attention_mask"}
    decoder = {
        "filename": "model.onnx",
        "session_options": {"provider_options": []},
        "head_size": HEAD_SIZE,
        "hidden_size": WIDTH,
        "num_attention_heads": HEADS,
        "num_hidden_layers": LAYERS,
        "num_key_value_heads": KEY_HEADS,
        "inputs": inputs | {"past_key_names": past[0], "past_value_names": past[1]},
        "outputs": {"logits": "logits", "present_key_names": present[0], "present_value_names": present[1]},
    }
    ends = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], END_TOKEN)
    return {
        "model": {"type": "llama", "vocab_size": VOCABULARY, "context_length": CONTEXT, "decoder": decoder, **ends},
        "search": {"do_sample": False, "max_length": CONTEXT, "past_present_share_buffer": True},
    }


def tokenizer() -> dict[str, Any]:
    tokens, merges = vocabulary()
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {
        "version": "1.0",
        "added_tokens": [{"id": END_TOKEN, "content": END_TEXT, "special": True, **flags}],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {token: at for at, token in enumerate(tokens)}, "merges": merges},
    }


def write_genai(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    write_onnx(folder / "model.onnx")
    specials = dict.fromkeys(["bos_token", "eos_token", "unk_token"], END_TEXT)
    files = {
        "genai_config": genai_config(),
        "tokenizer": tokenizer(),
        "tokenizer_config": {"tokenizer_class": "GPT2Tokenizer", **specials},
    }
    for name, contents in files.items():
        (folder / f"{name}.json").write_text(json.dumps(contents, ensure_ascii=False), encoding="utf-8")


def write(form: str, path: Path) -> None:
    if form == "genai":
        write_genai(path)
    else:
        write_gguf(form, path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("form", choices=[*GGUF_FORMS, "genai"])
    parser.add_argument("path", type=Path)
    write(**vars(parser.parse_args()))
