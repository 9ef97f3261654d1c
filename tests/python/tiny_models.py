"""Tiny models of every family, written as Hugging Face folders from seeds. It needs only NumPy.

A case's configuration has what a published one would, in tiny sizes, and leaves the rest to the family's defaults.
`transformers_digest.py` records what Transformers computes for each.
"""

import dataclasses
import json
import zlib
from collections.abc import Callable

import numpy as np

BATCH, LENGTH = 2, 12
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
MERGES = [
    *["Ġ t", "h e", "Ġt he", "Ġ a", "i n", "e r", "o n", "r e", "Ġ s", "a t", "Ġ w", "e n", "Ġ o", "i s", "e s"],
    *["o r", "a n", "i t", "Ġ c", "in g", "l l", "o u", "Ġ i", "s t", "a l", "Ġ b", "Ġ f", "e d", "a r"],
]
VOCABULARY = len(SPECIAL_TOKENS) + 256 + len(MERGES)
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def seeded(*words):
    """NumPy never changes the streams of this generator."""
    return np.random.RandomState(zlib.crc32(" ".join(words).encode()))


# The tensors of each family, as names and shapes.


def linear(name, inputs, outputs, has_bias=False):
    return {f"{name}.weight": (outputs, inputs)} | ({f"{name}.bias": (outputs,)} if has_bias else {})


def llama_layer(config):
    family, width, mlp = config["model_type"], config["hidden_size"], config["intermediate_size"]
    head = config.get("head_dim") or width // config["num_attention_heads"]
    queries = config["num_attention_heads"] * head
    keys = (config.get("num_key_value_heads") or config["num_attention_heads"]) * head
    bias, mlp_bias = config.get("attention_bias", False), config.get("mlp_bias", False)
    norms = ["input_layernorm", "post_attention_layernorm"]
    if family.startswith("gemma"):
        norms += ["pre_feedforward_layernorm", "post_feedforward_layernorm"]
    shapes = {f"{norm}.weight": (width,) for norm in norms}
    if family == "phi3":
        shapes |= linear("self_attn.qkv_proj", width, queries + 2 * keys) | linear("mlp.gate_up_proj", width, 2 * mlp)
    else:
        for name, outputs in {"q": queries, "k": keys, "v": keys}.items():
            shapes |= linear(f"self_attn.{name}_proj", width, outputs, bias or family == "qwen2")
        shapes |= linear("mlp.gate_proj", width, mlp, mlp_bias) | linear("mlp.up_proj", width, mlp, mlp_bias)
    if family in ("qwen3", "gemma3_text"):
        shapes |= {"self_attn.q_norm.weight": (head,), "self_attn.k_norm.weight": (head,)}
    return shapes | linear("self_attn.o_proj", queries, width, bias) | linear("mlp.down_proj", mlp, width, mlp_bias)


def llama_shapes(config):
    table = (config["vocab_size"], config["hidden_size"])
    shapes = {"model.embed_tokens.weight": table, "model.norm.weight": table[1:]}
    for layer in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in llama_layer(config).items()}
    is_tied = config.get("tie_word_embeddings", config["model_type"].startswith("gemma"))
    return shapes if is_tied else shapes | {"lm_head.weight": table}


def gpt2_shapes(config):
    width, mlp = config["n_embd"], config.get("n_inner") or 4 * config["n_embd"]
    modules = {"ln_f": (width,)}
    for layer in range(config["n_layer"]):
        own = {"ln_1": (width,), "attn.c_attn": (width, 3 * width), "attn.c_proj": (width, width)}
        own |= {"ln_2": (width,), "mlp.c_fc": (width, mlp), "mlp.c_proj": (mlp, width)}
        modules |= {f"h.{layer}.{name}": shape for name, shape in own.items()}
    table = (config["vocab_size"], width)
    shapes = {"transformer.wte.weight": table, "transformer.wpe.weight": (config["n_positions"], width)}
    for name, shape in modules.items():
        shapes |= {f"transformer.{name}.weight": shape, f"transformer.{name}.bias": shape[-1:]}
    return shapes if config.get("tie_word_embeddings", True) else shapes | {"lm_head.weight": table}


def gemma3_shapes(config):
    return {f"language_model.{name}": shape for name, shape in llama_shapes(config["text_config"]).items()}


# Inputs. Every case has the padding token 0 among its tokens.


def plain_tokens(name):
    tokens = seeded(name, "tokens").randint(1, VOCABULARY, (BATCH, LENGTH), np.int64)
    tokens[0, 3] = 0
    return {"input_ids": tokens}


def padded_tokens(name):
    """One row is padded on the left, and one on the right."""
    mask = np.ones((BATCH, LENGTH), np.int64)
    mask[0, :3] = mask[1, -4:] = 0
    return plain_tokens(name) | {"attention_mask": mask}


def placed_tokens(name):
    """Padded, and with the positions that `generate` would give."""
    feeds = padded_tokens(name)
    return feeds | {"position_ids": np.maximum(feeds["attention_mask"].cumsum(1) - 1, 0)}


@dataclasses.dataclass(frozen=True)
class Case:
    config: dict
    shapes: Callable[[dict], dict] = llama_shapes
    feeds: Callable[[str], dict] = plain_tokens
    dtype: str = "F32"  # or F16 or BF16
    shards: int = 1
    strips: str = ""  # a prefix that the file's names lack
    leftovers: Callable[[dict], dict] = lambda tensors: {}  # further tensors for the file, which are no parameters
    files: dict = dataclasses.field(default_factory=dict)  # further JSON files, by their paths in the folder
    auto_class: str = "AutoModelForCausalLM"
    output: str = "logits"

    def but(self, **fields):
        return dataclasses.replace(self, **fields)

    def with_config(self, **settings):
        return self.but(config=self.config | settings)

    def tensors(self):
        """The parameters, as the f32 numbers that the file holds. Norms and biases are far from 1 and 0."""
        tensors = {}
        for name, shape in self.shapes(self.config).items():
            values = seeded(name).standard_normal(shape)
            if len(shape) > 1:
                values /= np.sqrt(np.prod(shape[1:]))
            else:
                is_scale = name.endswith(("weight", "gamma")) and not self.config["model_type"].startswith("gemma")
                values = 0.3 * values + is_scale
            tensors[name.removeprefix(self.strips)] = rounded(values.astype(np.float32), self.dtype)
        return tensors


def rounded(values, dtype):
    if dtype == "BF16":
        return (values.view(np.uint32) & 0xFFFF0000).view(np.float32)
    return values.astype(np.float16).astype(np.float32) if dtype == "F16" else values


def write_safetensors(path, tensors, dtype="F32"):
    """Stores f32 arrays as `dtype`, and others as they are."""
    header, data = {"__metadata__": {"format": "pt"}}, bytearray()
    for name, values in tensors.items():
        stored = dtype if values.dtype == np.float32 else f"{values.dtype.kind.upper()}{8 * values.itemsize}"
        if stored == "BF16":
            values = (values.view(np.uint32) >> 16).astype(np.uint16)
        raw = values.astype(np.float16).tobytes() if stored == "F16" else values.tobytes()
        header[name] = {"dtype": stored, "shape": values.shape, "data_offsets": [len(data), len(data) + len(raw)]}
        data += raw
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def tokenizer_files():
    """A byte-level BPE of `VOCABULARY` tokens, with a chat template."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    letters = map(chr, [*printable, *range(256, 512 - len(printable))])
    spellings = [*SPECIAL_TOKENS, *letters, *(merge.replace(" ", "") for merge in MERGES)]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": True}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": index, "content": token} | flags for index, token in enumerate(SPECIAL_TOKENS)],
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "post_processor": None,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {token: index for index, token in enumerate(spellings)}, "merges": MERGES},
    }
    roles = dict(zip(["pad_token", "bos_token", "eos_token"], SPECIAL_TOKENS, strict=True))
    settings = roles | {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": CHAT_TEMPLATE}
    return {"tokenizer.json": tokenizer, "tokenizer_config.json": settings}


def write_folder(case, folder, tokenizer=False):
    """Takes a `Case` or the name of one, and gives the folder."""
    case = CASES[case] if isinstance(case, str) else case
    folder.mkdir(parents=True, exist_ok=True)
    files = {"config.json": case.config} | case.files | (tokenizer_files() if tokenizer else {})
    tensors = case.tensors()
    tensors |= case.leftovers(tensors)
    shards = [f"model-{shard + 1:05}-of-{case.shards:05}.safetensors" for shard in range(case.shards)]
    if case.shards == 1:
        shards = ["model.safetensors"]
    places = {name: shards[index % case.shards] for index, name in enumerate(tensors)}
    if case.shards > 1:
        files["model.safetensors.index.json"] = {"metadata": {}, "weight_map": places}
    for shard in shards:
        write_safetensors(folder / shard, {n: t for n, t in tensors.items() if places[n] == shard}, case.dtype)
    for name, contents in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(contents, indent=1))
    return folder


# The cases. Windows and original contexts are shorter than `LENGTH`.

TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2}
SIZES = TOKENS | {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}


def family(model_type, architecture, **settings):
    return Case({"model_type": model_type, "architectures": [f"{architecture}ForCausalLM"]} | SIZES | settings)


def longrope(pairs, **settings):
    short, long = np.linspace(1, 1.5, pairs), np.linspace(1.25, 9, pairs)
    return {"short_factor": short.tolist(), "long_factor": long.tolist()} | settings


def copy_of_table(tensors):
    inverse_frequencies = {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8, np.float32)}
    return inverse_frequencies | {"lm_head.weight": tensors["model.embed_tokens.weight"]}


def causal_buffers(tensors):
    return {"h.0.attn.bias": np.tri(8, dtype=np.float32)[None, None], "h.0.attn.masked_bias": np.float32([-1e4])}


LLAMA = family("llama", "Llama")
MISTRAL = family("mistral", "Mistral", sliding_window=5)
QWEN2 = family("qwen2", "Qwen2", sliding_window=5, use_sliding_window=False, max_window_layers=1, rope_theta=1e6)
QWEN3 = family("qwen3", "Qwen3", head_dim=32, tie_word_embeddings=True)
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 20, "sliding_window": 5}
GEMMA2 = family("gemma2", "Gemma2", **GEMMA, attn_logit_softcapping=2.0, final_logit_softcapping=3.0)
GEMMA3 = family("gemma3_text", "Gemma3", **GEMMA, num_hidden_layers=3, sliding_window_pattern=2)
PHI3 = family("phi3", "Phi3", pad_token_id=0)
GPT2_SIZES = {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 256}
GPT2 = Case({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]} | TOKENS | GPT2_SIZES, gpt2_shapes)

SLIDING, FULL = "sliding_attention", "full_attention"
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ORIGINAL = "original_max_position_embeddings"
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}

DECODERS = {
    "llama": LLAMA,
    "llama-smol": LLAMA.with_config(
        tie_word_embeddings=True, pad_token_id=0, rope_theta=100000, rms_norm_eps=1e-5, rope_scaling=None
    ).but(dtype="BF16", shards=3),
    "llama-biases": LLAMA.with_config(attention_bias=True, mlp_bias=True, head_dim=8, hidden_act="gelu"),
    "llama-old": LLAMA.with_config(num_key_value_heads=None, pad_token_id=-VOCABULARY).but(dtype="F16"),
    "llama-stored-copy": LLAMA.with_config(tie_word_embeddings=True).but(leftovers=copy_of_table),
    "llama-falsely-tied": LLAMA.with_config(tie_word_embeddings=True).but(shapes=lambda _: llama_shapes(LLAMA.config)),
    "llama-headless": LLAMA.with_config(tie_word_embeddings=True).but(strips="model."),
    "llama-padded": LLAMA.but(feeds=padded_tokens),
    "llama-linear": LLAMA.with_config(rope_scaling={"type": "linear", "factor": 2.5}).but(feeds=placed_tokens),
    "llama-dynamic": LLAMA.with_config(max_position_embeddings=8, rope_scaling={"type": "dynamic", "factor": 3.0}),
    "llama-3": LLAMA.with_config(rope_theta=50.0, rope_scaling=LLAMA3 | {ORIGINAL: 32}),
    "llama-3-parameters": LLAMA.with_config(rope_parameters=LLAMA3 | {ORIGINAL: 64, "rope_theta": 500.0}),
    "llama-yarn": LLAMA.with_config(
        rope_parameters={"rope_type": "yarn", "factor": 4.0, ORIGINAL: 64, "rope_theta": 100.0}
        | {"beta_fast": 6.0, "beta_slow": 0.5, "truncate": False, "mscale": 2.0, "mscale_all_dim": 0.5}
    ),
    "mistral": MISTRAL,
    "mistral-no-window": MISTRAL.with_config(sliding_window=None, head_dim=32, rope_theta=1e6),
    "mistral-layer-types": MISTRAL.with_config(layer_types=[FULL, SLIDING], head_dim=16).but(feeds=placed_tokens),
    "qwen2": QWEN2,
    "qwen2-window": QWEN2.with_config(use_sliding_window=True, tie_word_embeddings=True),
    "qwen2-yarn": QWEN2.with_config(rope_theta=100.0, rope_scaling={"type": "yarn", "factor": 4.0, ORIGINAL: 256}),
    "qwen3": QWEN3,
    "qwen3-layer-types": QWEN3.with_config(
        attention_bias=True,
        use_sliding_window=True,
        sliding_window=3,
        layer_types=[SLIDING, FULL],
        rope_parameters={"rope_type": "yarn", "factor": 2.0, ORIGINAL: 128, "attention_factor": 1.5},
    ),
    "gemma2": GEMMA2,
    "gemma2-padded": GEMMA2.with_config(layer_types=[FULL, SLIDING]).but(feeds=placed_tokens, dtype="BF16"),
    "gemma2-defaults": family("gemma2", "Gemma2", head_dim=16, hidden_act="gelu"),
    "gemma2-no-caps": GEMMA2.with_config(attn_logit_softcapping=None, final_logit_softcapping=None),
    "gemma3": GEMMA3,
    "gemma3-linear": GEMMA3.with_config(
        rope_theta=500.0, rope_local_base_freq=50.0, rope_scaling={"rope_type": "linear", "factor": 8.0}
    ),
    "gemma3-parameters": GEMMA3.with_config(
        layer_types=[FULL, SLIDING, SLIDING],
        final_logit_softcapping=3.0,
        rope_parameters={
            FULL: {"rope_type": "linear", "factor": 4.0, "rope_theta": 300.0},
            SLIDING: {"rope_type": "default", "rope_theta": 30.0},
        },
    ),
    "gemma3-with-vision": Case(
        {
            "model_type": "gemma3",
            "architectures": ["Gemma3ForConditionalGeneration"],
            "eos_token_id": [2, 5],
            "image_token_index": VOCABULARY,
            "text_config": family("gemma3_text", "Gemma3", **GEMMA, num_hidden_layers=6).config,
            "vision_config": VISION | {"model_type": "siglip_vision_model", "image_size": 4, "patch_size": 2},
            "mm_tokens_per_image": 4,
        },
        gemma3_shapes,
        leftovers=lambda _: {"multi_modal_projector.mm_soft_emb_norm.weight": np.ones(8, np.float32)},
    ),
    "phi3": PHI3.with_config(sliding_window=5),
    "phi3-longrope": PHI3.with_config(**{ORIGINAL: 8}, rope_scaling=longrope(8, type="longrope")),
    "phi3-short": PHI3.with_config(**{ORIGINAL: LENGTH}, rope_scaling=longrope(8, type="longrope")),
    "phi3-partial": PHI3.with_config(
        **{ORIGINAL: 8},
        partial_rotary_factor=0.75,
        tie_word_embeddings=True,
        rope_scaling=longrope(6, type="su", attention_factor=1.1),
    ).but(feeds=placed_tokens),
    "gpt2": GPT2,
    "gpt2-original": GPT2.with_config(n_ctx=256).but(strips="transformer.", leftovers=causal_buffers),
    "gpt2-padded": GPT2.with_config(scale_attn_by_inverse_layer_idx=True, n_inner=96).but(feeds=placed_tokens),
    "gpt2-unscaled": GPT2.with_config(
        scale_attn_weights=False, tie_word_embeddings=False, activation_function="relu", layer_norm_epsilon=1e-3
    ),
}
FAMILIES = ["llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3", "phi3", "gpt2"]  # a plain case of each
CASES = dict(DECODERS)
