"""Tiny encoders of every family and with every head, as cases of `tiny_models.py`."""

import numpy as np
from tiny_models import BATCH, LENGTH, VOCABULARY, Case, linear, padded_tokens, seeded

WIDTH, MLP, LABELS = 32, 48, 3


def dense(name, inputs=WIDTH, outputs=WIDTH):
    return linear(name, inputs, outputs, has_bias=True)


def norms(*names):
    return {f"{name}.{part}": (WIDTH,) for name in names for part in ("weight", "bias")}


def under(prefix, shapes):
    return {prefix + name: shape for name, shape in shapes.items()}


def layers(prefix, shapes):
    return under(f"{prefix}.0.", shapes) | under(f"{prefix}.1.", shapes)


def embeddings(config, types=True):
    rows = {"word": VOCABULARY, "position": config["max_position_embeddings"]}
    rows |= {"token_type": config.get("type_vocab_size", 2)} if types else {}
    tables = {f"{name}_embeddings.weight": (count, WIDTH) for name, count in rows.items()}
    return under("embeddings.", tables | norms("LayerNorm"))


def bert(config):
    layer = norms("attention.output.LayerNorm", "output.LayerNorm") | dense("attention.output.dense")
    for name in ("query", "key", "value"):
        layer |= dense(f"attention.self.{name}")
    layer |= dense("intermediate.dense", WIDTH, MLP) | dense("output.dense", MLP, WIDTH)
    return embeddings(config) | layers("encoder.layer", layer)


def distilbert(config):
    layer = norms("sa_layer_norm", "output_layer_norm") | dense("ffn.lin1", WIDTH, MLP) | dense("ffn.lin2", MLP, WIDTH)
    for name in ("q", "k", "v", "out"):
        layer |= dense(f"attention.{name}_lin")
    return embeddings(config, types=False) | layers("transformer.layer", layer)


def like_vit(config, layer):
    size, patch = (np.broadcast_to(config[key], 2).tolist() for key in ("image_size", "patch_size"))
    for name in ("query", "key", "value"):
        layer |= linear(f"attention.attention.{name}", WIDTH, WIDTH, config.get("qkv_bias", True))
    stem = {
        "cls_token": (1, 1, WIDTH),
        "position_embeddings": (1, (size[0] // patch[0]) * (size[1] // patch[1]) + 1, WIDTH),
        "patch_embeddings.projection.weight": (WIDTH, config.get("num_channels", 3), *patch),
        "patch_embeddings.projection.bias": (WIDTH,),
    }
    layer |= dense("attention.output.dense")
    return under("embeddings.", stem) | layers("encoder.layer", layer) | norms("layernorm")


def vit(config):
    mlp = dense("intermediate.dense", WIDTH, MLP) | dense("output.dense", MLP, WIDTH)
    return like_vit(config, norms("layernorm_before", "layernorm_after") | mlp)


def dinov2(config):
    mlp = dense("mlp.fc1", WIDTH, 2 * WIDTH) | dense("mlp.fc2", 2 * WIDTH, WIDTH)
    if config.get("use_swiglu_ffn"):
        mlp = dense("mlp.weights_in", WIDTH, 2 * 48) | dense("mlp.weights_out", 48, WIDTH)
    return like_vit(config, norms("norm1", "norm2") | mlp | {f"layer_scale{i}.lambda1": (WIDTH,) for i in (1, 2)})


def typed_tokens(name):
    return padded_tokens(name) | {"token_type_ids": seeded(name, "types").randint(0, 2, (BATCH, LENGTH), np.int64)}


def roberta_tokens(name):
    """Its padding token is 1, and its positions follow from that and not from the mask."""
    feeds = padded_tokens(name)
    return feeds | {"input_ids": np.where(feeds["attention_mask"], feeds["input_ids"], 1)}


def pictures(*shape):
    return lambda name: {"pixel_values": seeded(name, "pixels").standard_normal((BATCH, *shape)).astype(np.float32)}


SIZES = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = {"vocab_size": VOCABULARY, "max_position_embeddings": LENGTH + 2}
FAMILIES = {  # the class's name, the prefix, the configuration, the tensors and the inputs
    "bert": ("Bert", "bert.", SIZES | TEXT | {"intermediate_size": MLP}, bert, typed_tokens),
    "roberta": ("Roberta", "roberta.", SIZES | TEXT | {"intermediate_size": MLP}, bert, roberta_tokens),
    "xlm-roberta": ("XLMRoberta", "roberta.", SIZES | TEXT | {"intermediate_size": MLP}, bert, roberta_tokens),
    "distilbert": (
        "DistilBert",
        "distilbert.",
        TEXT | {"dim": WIDTH, "hidden_dim": MLP, "n_layers": 2, "n_heads": 4},
        distilbert,
        padded_tokens,
    ),
    "vit": (
        "ViT",
        "vit.",
        SIZES | {"intermediate_size": MLP, "image_size": 12, "patch_size": 4},
        vit,
        pictures(3, 12, 12),
    ),
    "dinov2": (
        "Dinov2",
        "dinov2.",
        SIZES | {"mlp_ratio": 2, "image_size": 20, "patch_size": 4},
        dinov2,
        pictures(3, 20, 20),
    ),
}


def case(family, ending, head=None, inner=None, output="logits", **settings):
    """`inner` is what the head has behind the family's prefix."""
    name, prefix, config, body, feeds = FAMILIES[family]
    if "Classification" in ending:
        settings |= {"id2label": {str(index): f"class {index}" for index in range(LABELS)}}
    config = {"model_type": family, "architectures": [name + ending]} | config | settings
    return Case(
        config,
        lambda config: under(prefix if head else "", body(config) | (inner or {})) | (head or {}),
        feeds,
        auto_class=name + ending,
        output=output,
    )


def word_scores(transform, norm, bias):
    return dense(transform) | norms(norm) | {bias: (VOCABULARY,)}


def old_names(shapes):
    renamed = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}
    ends = lambda name: ".".join(name.split(".")[-2:])  # noqa: E731
    return lambda config: {n.replace(ends(n), renamed.get(ends(n), ends(n))): s for n, s in shapes(config).items()}


def pretraining_leftovers(_):
    return {
        "bert.embeddings.position_ids": np.arange(LENGTH + 2)[None],
        "cls.seq_relationship.bias": np.float32([1, 2]),
    }


POOLER, CLASSIFIER = dense("pooler.dense"), dense("classifier", WIDTH, LABELS)
ANSWERS, NEXT = dense("qa_outputs", WIDTH, 2), dense("cls.seq_relationship", WIDTH, 2)
BERT_WORDS = word_scores(
    "cls.predictions.transform.dense", "cls.predictions.transform.LayerNorm", "cls.predictions.bias"
)
ROBERTA_WORDS = word_scores("lm_head.dense", "lm_head.layer_norm", "lm_head.bias")
BERT_MASKED = case("bert", "ForMaskedLM", BERT_WORDS, hidden_act="relu", layer_norm_eps=1e-3)

ENCODERS = {
    "bert": case("bert", "Model", inner=POOLER, output="pooler_output"),
    "bert-masked": BERT_MASKED.but(shapes=old_names(BERT_MASKED.shapes), leftovers=pretraining_leftovers),
    "bert-pretraining": case("bert", "ForPreTraining", BERT_WORDS | NEXT, POOLER, "seq_relationship_logits"),
    "bert-next": case("bert", "ForNextSentencePrediction", NEXT, POOLER),
    "bert-texts": case("bert", "ForSequenceClassification", CLASSIFIER, POOLER).but(dtype="BF16", shards=2),
    "bert-tokens": case("bert", "ForTokenClassification", CLASSIFIER),
    "bert-answers": case("bert", "ForQuestionAnswering", ANSWERS, output="end_logits"),
    "roberta": case("roberta", "Model", output="last_hidden_state"),
    "roberta-masked": case("roberta", "ForMaskedLM", ROBERTA_WORDS, hidden_act="relu", type_vocab_size=1),
    "roberta-answers": case("roberta", "ForQuestionAnswering", ANSWERS, output="start_logits"),
    "xlm-roberta": case(
        "xlm-roberta",
        "ForSequenceClassification",
        dense("classifier.dense") | dense("classifier.out_proj", WIDTH, LABELS),
    ),
    "distilbert": case("distilbert", "ForSequenceClassification", dense("pre_classifier") | CLASSIFIER),
    "distilbert-tokens": case("distilbert", "ForTokenClassification", CLASSIFIER),
    "distilbert-untied": case(
        "distilbert",
        "ForMaskedLM",
        dense("vocab_transform") | norms("vocab_layer_norm") | dense("vocab_projector", WIDTH, VOCABULARY),
        tie_word_embeddings=False,
        activation="silu",
    ),
    "vit": case("vit", "ForImageClassification", CLASSIFIER),
    "vit-oblong": case(
        "vit",
        "Model",
        inner=dense("pooler.dense", WIDTH, 8),
        output="pooler_output",
        **{"image_size": [8, 13], "patch_size": [2, 4], "num_channels": 1, "qkv_bias": False},
        **{"pooler_output_size": 8, "pooler_act": "gelu"},
    ).but(feeds=pictures(1, 8, 13)),
    "dinov2": case("dinov2", "Model", output="pooler_output"),
    "dinov2-resized": case("dinov2", "Model", output="last_hidden_state").but(feeds=pictures(3, 13, 28)),
    "dinov2-gated": case(
        "dinov2", "ForImageClassification", dense("classifier", 2 * WIDTH, LABELS), use_swiglu_ffn=True
    ),
}
