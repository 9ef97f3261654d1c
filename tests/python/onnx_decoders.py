"""Writes tiny ONNX decoders in the spellings of GenAI, Optimum and transformers.js, and runs them in a plain loop."""

import zlib
from dataclasses import dataclass

import numpy as np
import onnx
import onnx.parser

VOCABULARY, WIDTH, HEADS, KEY_HEADS, HEAD_SIZE, LAYERS, CONTEXT = 61, 64, 4, 2, 16, 2, 40
LONG_FROM = 12
PASTS = [f"past_key_values.{layer}.{part}" for layer in range(LAYERS) for part in ("key", "value")]
ENCODED = [f"past_key_values.0.encoder.{part}" for part in ("key", "value")]


@dataclass(frozen=True)
class Spelling:
    attention: str = "spelled"  # or grouped, packed, multi_head or standard
    positions: str = "ids"  # or range, mask or slice; or inside, for grouped attention's own rotation
    rotary: bool = True  # or else a learned table
    weights: str = "f32"  # or int4 or int8
    half: bool = False
    window: int = 0
    buffered: bool = False  # grouped attention keeps only its window
    cap: float = 0
    fills: bool = False  # hides keys with Where, as GPT-2 does
    merged: bool = False
    long_tables: bool = False
    keeps_logits: bool = False
    has_past: bool = True
    has_encoder: bool = False  # it also attends to the keys and values of an encoder, under their mask
    oddity: str = ""


JOINED = {
    "genai-int4": Spelling("packed", "inside", weights="int4"),
    "genai-window": Spelling("grouped", "inside", window=5),
    "genai-cap": Spelling("grouped", "ids", window=5, cap=1.5, keeps_logits=True),
    "genai-q4f16": Spelling("grouped", "ids", weights="int4", half=True),
    "genai-multi-head": Spelling("multi_head"),
    "standard": Spelling("standard", "range"),
    "spelled": Spelling(),
    "spelled-slices": Spelling(positions="slice", window=5, cap=1.5),
    "spelled-int8": Spelling(weights="int8"),
    "spelled-f16": Spelling(half=True, window=5),
    "counted-mask": Spelling(positions="mask", rotary=False),
    "merged": Spelling(positions="range", rotary=False, fills=True, merged=True),
    "periodic": Spelling(oddity="periodic"),
}


class Writer:
    """Each method adds nodes in ONNX's text syntax, and gives the name of their result."""

    def __init__(self, spelling):
        self.spelling, self.lines, self.stored, self.count = spelling, [], {}, 0
        self.float, self.float_code = (np.float16, 10) if spelling.half else (np.float32, 1)

    def name_of(self, value):
        if isinstance(value, str):
            return value
        array = np.asarray(value, self.float if isinstance(value, float) else None)
        name = f"stored_{zlib.crc32(array.tobytes() + str((array.shape, array.dtype)).encode())}"
        self.stored[name] = array
        return name

    def op(self, kind, *inputs, results=1, **attributes):
        names = [f"t{self.count + i}" for i in range(results)]
        self.count += results
        settings = ", ".join(f"{key} = {value}" for key, value in attributes.items())
        operands = ", ".join(self.name_of(each) or '""' for each in inputs)
        self.lines.append(f"{', '.join(names)} = {kind} {f'<{settings}>' if settings else ''} ({operands})")
        return names[0] if results == 1 else names

    def branch(self, condition, then, otherwise):
        bodies = {}
        for key, build in {"then_branch": then, "else_branch": otherwise}.items():
            outer, self.lines = self.lines, []
            results = [self.op("Identity", result) for result in build()]
            bodies[key], self.lines = f"{key} () => ({', '.join(results)}) {{ {' '.join(self.lines)} }}", outer
        return self.op("If", condition, results=len(results), **bodies)

    def size(self, x, axis):
        return self.op("Gather", self.op("Shape", x), axis)

    def cast(self, x):
        return self.op("Cast", x, to=self.float_code)

    def random(self, name, *shape, scale=1.0):
        return (np.random.default_rng(list(name.encode())).standard_normal(shape) * scale).astype(self.float)

    def blocks(self, name, rows, depth):
        codes = np.random.default_rng(list(name.encode())).integers(256, size=(rows, depth // 16, 8), dtype=np.uint8)
        return codes, self.random(name, rows, depth // 16, scale=0.04)

    def linear(self, name, x, outputs):
        if self.spelling.weights == "int4":
            sizes = {"K": WIDTH, "N": outputs, "bits": 4, "block_size": 16}
            return self.op("com.microsoft.MatMulNBits", x, *self.blocks(name, outputs, WIDTH), **sizes)
        weights = self.random(name, WIDTH, outputs, scale=0.2)
        if self.spelling.weights != "int8":
            return self.op("MatMul", x, weights)
        codes, scale, zero = self.op("DynamicQuantizeLinear", x, results=3)
        sums = self.op("MatMulInteger", codes, np.round(weights * 50).astype(np.int8), zero)
        return self.op("Mul", self.cast(sums), self.op("Mul", scale, 0.02))

    def embed(self):
        if self.spelling.weights != "int4":
            return self.op("Gather", self.random("embedding", VOCABULARY, WIDTH), "input_ids")
        codes, scales = self.blocks("embedding", VOCABULARY, WIDTH)
        table = self.op("Reshape", codes, [VOCABULARY, WIDTH // 2])
        return self.op("com.microsoft.GatherBlockQuantized", table, "input_ids", scales * 4, bits=4, block_size=16)

    def norm(self, x):
        return self.op("LayerNormalization", x, 1 + self.random("gain", WIDTH, scale=0.1))

    def split_heads(self, x):
        return self.op("Transpose", self.op("Reshape", x, [0, 0, -1, HEAD_SIZE]), perm=[0, 2, 1, 3])

    def merge_heads(self, x):
        return self.op("Reshape", self.op("Transpose", x, perm=[0, 2, 1, 3]), [0, 0, -1])

    def repeat_heads(self, x):
        repeated = self.op("Expand", self.op("Unsqueeze", x, [2]), [1, 1, HEADS // KEY_HEADS, 1, 1])
        return self.op("Reshape", repeated, [0, HEADS, -1, HEAD_SIZE])

    def waves(self, base):
        angles = np.outer(np.arange(CONTEXT), base ** -np.linspace(0, 1, HEAD_SIZE // 2, endpoint=False))
        return [np.cos(angles).astype(self.float), np.sin(angles).astype(self.float)]

    def at_positions(self, table):
        """[batch or 1, new, columns]."""
        past, total = (self.op("Unsqueeze", each, [0]) for each in (self.past, self.total))
        if self.spelling.positions == "slice":
            return self.op("Unsqueeze", self.op("Slice", table, past, total, [0]), [0])
        if self.spelling.positions == "range":
            return self.op("Gather", table, self.op("Unsqueeze", self.op("Range", self.past, self.total, 1), [0]))
        if self.spelling.positions == "mask":
            counted = self.op("Sub", self.op("CumSum", "attention_mask", 1), 1)
            if self.spelling.oddity == "shifted_prompt":
                counted = self.op("Add", counted, self.op("Min", self.op("Sub", self.size("input_ids", 1), 1), 1))
            return self.op("Gather", table, self.op("Slice", counted, past, total, [1]))
        return self.op("Gather", self.op("Slice", table, [0], total, [0]), "position_ids")

    def rotate(self, x):
        if not self.spelling.rotary:
            return x
        cos, sin = (self.op("Unsqueeze", self.at_positions(np.tile(table, 2)), [1]) for table in self.tables)
        first, second = self.op("Split", x, results=2, axis=3, num_outputs=2)
        turned = self.op("Concat", self.op("Neg", second), first, axis=3)
        return self.op("Add", self.op("Mul", x, cos), self.op("Mul", turned, sin))

    def hide(self, scores):
        spelling, lowest = self.spelling, float(np.finfo(self.float).min)
        keys = self.op("Range", 0, self.total, 1)
        queries = self.op("Unsqueeze", self.op("Range", self.past, self.total, 1), [1])
        back = self.op("Sub", queries, keys)
        visible = self.op("GreaterOrEqual", back, -CONTEXT if spelling.oddity == "bidirectional" else 0)
        if spelling.oddity == "late_window":
            visible = self.op("And", visible, self.op("Or", self.op("Less", back, 5), self.op("Less", queries, 11)))
        if spelling.window:
            visible = self.op("And", visible, self.op("Less", back, spelling.window))
        if spelling.oddity == "chunks":
            visible = self.op("And", visible, self.op("Equal", self.op("Div", queries, 8), self.op("Div", keys, 8)))
        if spelling.oddity == "alibi":
            scores = self.op("Sub", scores, self.op("Mul", self.cast(back), 0.25))
        if spelling.fills:
            scores = self.op("Where", visible, scores, lowest)
        is_token = self.op("Cast", self.op("Unsqueeze", "attention_mask", [1, 2]), to=9)
        return self.op("Add", scores, self.op("Where", self.op("And", visible, is_token), 0.0, lowest))

    def grouped(self, q, k, v, pasts):
        spelling = self.spelling
        ends = self.op("Cast", self.op("Sub", self.op("ReduceSum", "attention_mask", [1], keepdims=0), 1), to=6)
        rotates = spelling.positions == "inside"
        if not rotates:
            q, k = (self.op("com.microsoft.RotaryEmbedding", x, "position_ids", *self.tables) for x in (q, k))
        parts = [self.op("Concat", q, k, v, axis=2), "", ""] if spelling.attention == "packed" else [q, k, v]
        return self.op(
            "com.microsoft.GroupQueryAttention",
            *(*parts, *pasts, ends, self.op("Cast", self.total, to=6), *(self.tables if rotates else [])),
            results=3,
            **{"num_heads": HEADS, "kv_num_heads": KEY_HEADS, "do_rotary": int(rotates)},
            **{"local_window_size": spelling.window or -1, "softcap": float(spelling.cap)},
            sliding_window_cache=int(spelling.buffered),
        )

    def attend(self, q, k, v, pasts):
        """Gives the result and the two presents."""
        spelling = self.spelling
        if spelling.attention in ("grouped", "packed"):
            return self.grouped(q, k, v, pasts)
        q, k, v = self.rotate(self.split_heads(q)), self.rotate(self.split_heads(k)), self.split_heads(v)
        if spelling.attention == "standard":
            y, *presents = self.op("Attention", q, k, v, "", *pasts, results=3, is_causal=1)
            return self.merge_heads(y), *presents
        if pasts and spelling.oddity == "fading":
            pasts = [self.op("Mul", past, 0.9) for past in pasts]
        presents = [self.op("Concat", *pair, axis=2) for pair in zip(pasts, (k, v), strict=True)] if pasts else [k, v]
        k, v = (self.repeat_heads(present) for present in presents)
        if spelling.attention == "multi_head":
            q, k, v = (self.merge_heads(x) for x in (q, k, v))
            bias = self.hide(0.0)
            return self.op("com.microsoft.MultiHeadAttention", q, k, v, "", "", bias, num_heads=HEADS), *presents
        scores = self.op("Mul", self.op("MatMul", q, self.op("Transpose", k, perm=[0, 1, 3, 2])), 0.25)
        if spelling.cap:
            scores = self.op("Mul", self.op("Tanh", self.op("Div", scores, spelling.cap)), spelling.cap)
        y = self.op("MatMul", self.op("Softmax", self.hide(scores)), v)
        if spelling.oddity == "peeks":
            y = self.op("Add", y, self.op("ReduceMean", v, [2]))
        return self.merge_heads(y), *presents

    def attend_to_encoder(self, q):
        keys, values = (f'"{name}"' for name in ENCODED)
        scores = self.op("MatMul", self.split_heads(q), self.op("Transpose", keys, perm=[0, 1, 3, 2]))
        if self.spelling.cap:
            scores = self.op("Mul", self.op("Tanh", self.op("Div", scores, self.spelling.cap)), self.spelling.cap)
        is_token = self.op("Cast", self.op("Unsqueeze", "encoder_attention_mask", [1, 2]), to=9)
        scores = self.op("Add", scores, self.op("Where", is_token, 0.0, -1e30))
        return self.merge_heads(self.op("MatMul", self.op("Softmax", scores), values))

    def odd_input(self, x):
        if self.spelling.oddity == "running_sum":
            return self.op("CumSum", x, 1)
        if self.spelling.oddity == "one_length":
            is_odd = self.op("Equal", self.past, 9)
            return self.branch(is_odd, lambda: [self.op("Neg", x)], lambda: [x])
        if self.spelling.oddity == "long_texts":
            return self.branch(self.op("Greater", self.total, LONG_FROM), lambda: [self.op("Neg", x)], lambda: [x])
        if self.spelling.oddity == "periodic":
            phases = self.op("Mod", self.op("Range", self.past, self.total, 1), 3)
            return self.op("Add", x, self.op("Unsqueeze", self.cast(phases), [1]))
        return x

    def network(self, has_past=True):
        """Gives the logits and the presents."""
        spelling, new = self.spelling, self.size("input_ids", 1)
        if spelling.attention in ("grouped", "packed"):
            self.total = self.size("attention_mask", 1)
        else:
            self.past = self.size(f'"{PASTS[0]}"', 2) if has_past else 0
            self.total = self.op("Add", self.past, new)
        self.tables = self.waves(100.0)
        if spelling.long_tables:
            is_long = self.op("Greater", self.total, LONG_FROM)
            self.tables = self.branch(is_long, lambda: self.waves(7.0), lambda: [t[:LONG_FROM] for t in self.tables])

        x, presents = self.odd_input(self.embed()), []
        if not spelling.rotary:
            x = self.op("Add", x, self.at_positions(self.random("positions", CONTEXT, WIDTH)))
        for layer in range(LAYERS):
            normed = self.norm(x)
            widths = {"q": WIDTH, "k": KEY_HEADS * HEAD_SIZE, "v": KEY_HEADS * HEAD_SIZE}
            parts = [self.linear(f"{part}{layer}", normed, width) for part, width in widths.items()]
            y, *pair = self.attend(*parts, [f'"{name}"' for name in PASTS[2 * layer : 2 * layer + 2] if has_past])
            x = self.op("Add", x, self.linear(f"o{layer}", y, WIDTH))
            if spelling.has_encoder:
                x = self.op("Add", x, self.attend_to_encoder(self.linear(f"cross{layer}", self.norm(x), WIDTH)))
            x = self.op("Add", x, self.op("Tanh", self.linear(f"up{layer}", self.norm(x), WIDTH)))
            presents += pair
        if spelling.keeps_logits:
            x = self.op("Slice", x, self.op("Unsqueeze", self.op("Neg", "num_logits_to_keep"), [0]), [2**62], [1])
        return [self.linear("head", self.norm(x), VOCABULARY), *presents]

    def model(self):
        spelling = self.spelling
        if spelling.merged:
            results = self.branch("use_cache_branch", self.network, lambda: self.network(has_past=False))
        else:
            results = self.network(spelling.has_past)
        outputs = ["logits", *(f'"{name.replace("past_key_values", "present")}"' for name in PASTS)]
        self.lines += [f"{output} = Identity ({result})" for output, result in zip(outputs, results, strict=True)]

        floats = "float16" if spelling.half else "float"
        head_size = "kv_cache_dim" if spelling.attention == "packed" else HEAD_SIZE
        inputs = [
            "int64[batch, new] input_ids",
            f"int64[batch, {'new' if spelling.merged else 'total'}] attention_mask",
        ]
        inputs += [f'{floats}[batch, {KEY_HEADS}, past, {head_size}] "{name}"' for name in PASTS] * spelling.has_past
        if spelling.has_encoder:
            inputs += [f'float[batch, {HEADS}, source, {HEAD_SIZE}] "{name}"' for name in ENCODED]
            inputs.append("int64[batch, source] encoder_attention_mask")
        inputs += ["int64[batch, new] position_ids"] * (spelling.positions == "ids")
        inputs += ["bool[1] use_cache_branch"] * spelling.merged + ["int64 num_logits_to_keep"] * spelling.keeps_logits
        model = onnx.parser.parse_model(
            '<ir_version: 10, opset_import: ["": 23, "com.microsoft": 1]>'
            f"decoder ({', '.join(inputs)}) => ({', '.join(outputs)}) {{ {' '.join(self.lines)} }}"
        )
        model.graph.initializer.extend(onnx.numpy_helper.from_array(*reversed(each)) for each in self.stored.items())
        return model


def empty_pasts(spelling, rows=1):
    return [np.zeros((rows, KEY_HEADS, 0, HEAD_SIZE), np.float16 if spelling.half else np.float32) for _ in PASTS]


def feeds_for(spelling, tokens, pasts):
    """What a loop feeds for the new `tokens`, [rows, new]."""
    (rows, new), seen = np.shape(tokens), pasts[0].shape[2]
    feeds = {"input_ids": np.array(tokens, np.int64), "attention_mask": np.ones((rows, seen + new), np.int64)}
    if spelling.positions == "ids":
        feeds["position_ids"] = np.tile(np.arange(seen, seen + new), (rows, 1))
    if spelling.merged:
        feeds["use_cache_branch"] = np.array([seen > 0])
    if spelling.keeps_logits:
        feeds["num_logits_to_keep"] = np.array(1)
    return feeds | dict(zip(PASTS, pasts, strict=True))
