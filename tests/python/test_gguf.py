"""GGUF files agree with PyPI's `gguf` in both directions, and a bad one gets an error that names the cause."""

import json
import resource
import struct
from pathlib import Path

import cotan as package
import gguf
import numpy as np
import onnx
import pytest
import safetensors.numpy
from gguf import GGMLQuantizationType as Type
from onnx_models import make_model, normal

SCALARS = ["uint8", "int8", "uint16", "int16", "uint32", "int32", "float32", "uint64", "int64", "float64"]
TYPES = ["F32", "F16", "BF16", "F64", "I8", "I16", "I32", "I64", *package.BlockFormat.__members__]
MODEL = {"general.architecture": "llama"}
PARTS = [f"m-0000{part}-of-00003.gguf" for part in (1, 2, 3)]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def stored_bytes(name):
    return np.random.default_rng(0).integers(0, 256, (3, 2 * gguf.GGML_QUANT_SIZES[Type[name]][1]), np.uint8)


def write_everything(path, alignment=None, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    for name in SCALARS:
        getattr(writer, f"add_{name}")(name, 7)
    writer.add_uint64("large", 2**64 - 1)
    writer.add_bool("flag", True)
    writer.add_array("texts", ["a", "", 'é\n"', b"\xe2\x82".decode(errors="replace")])
    writer.add_array("reals", [0.5, 0.1])
    writer.add_array("lists", [[1, 2], ["a"], [[True]]])
    for name in TYPES:
        writer.add_tensor(name, stored_bytes(name), raw_dtype=Type[name])
    finish(writer)


def contents():
    return {path.name: path.read_bytes() for path in Path().iterdir() if path.is_file()}


def some_tensors(seed=0):
    return {name: normal(4, 32, seed=seed + index) for index, name in enumerate("zyxwv")}


@pytest.mark.parametrize("alignment", [None, 8, 4096])
@pytest.mark.parametrize("map_files", [False, True])
def test_a_file_is_read_as_stored_and_written_back_byte_for_byte(alignment, map_files):
    write_everything("a.gguf", alignment)
    tensors, metadata = package.load_gguf("a.gguf", map_files=map_files)
    assert list(tensors) == TYPES
    for name, tensor in tensors.items():
        assert (tensor.format or tensor.data.dtype).name == name
        assert tensor.shape == (3, 2 * gguf.GGML_QUANT_SIZES[Type[name]][0])
        assert np.asarray(tensor.data).tobytes() == stored_bytes(name).tobytes()
    assert [metadata[name] for name in SCALARS] == [7] * len(SCALARS)
    assert (metadata["large"], metadata["flag"], metadata["texts"][2]) == (2**64 - 1, True, 'é\n"')
    package.save_gguf(tensors, "b.gguf", metadata=metadata)
    assert Path("b.gguf").read_bytes() == Path("a.gguf").read_bytes() == package.to_gguf(tensors, metadata=metadata)


def test_gguf_reads_what_is_written():
    weights = normal(2, 3, 32)
    stored = package.GgufTensor(package.quantize(weights, "q5_1"), package.BlockFormat.Q5_1)
    metadata = {"count": 3, "below": -3, "far": 2**40, "real": 0.5, "short": np.int16(2), "ids": [1, 2], "on": False}
    package.save_gguf({"w": weights, "q": stored}, "a.gguf", metadata=metadata)
    reader = gguf.GGUFReader("a.gguf")
    assert {key: reader.fields[key].contents() for key in metadata} == metadata
    types = [reader.fields[key].types[-1].name for key in metadata]
    assert types == ["UINT32", "INT32", "INT64", "FLOAT32", "INT16", "INT32", "BOOL"]
    plain, quantized = reader.tensors
    np.testing.assert_array_equal(plain.data, weights)
    np.testing.assert_array_equal(gguf.dequantize(quantized.data, quantized.tensor_type), stored.numbers())


def test_load_tensors_gives_numbers_and_text():
    write_everything("a.gguf", 64)
    for source in "a.gguf", Path("a.gguf").read_bytes():
        tensors, metadata = package.load_tensors(source)
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(tensors["Q6_K"], gguf.dequantize(stored_bytes("Q6_K"), Type.Q6_K))
        assert json.loads(metadata["lists"]) == [[1, 2], ["a"], [[True]]] and metadata["reals"] == "[0.5,0.1]"
        assert json.loads(metadata["texts"])[2] == 'é\n"' and "general.alignment" not in metadata


def test_tokens_that_are_no_utf8_survive():
    tokens = [b"\xe2\x82".decode(errors="surrogateescape"), "é"]
    data = package.to_gguf({}, metadata={"tokens": tokens})
    assert package.load_gguf(data).metadata["tokens"] == tokens
    assert json.loads(package.load_tensors(data).metadata["tokens"]) == tokens


def test_loaded_tensors_do_not_depend_on_the_file():
    weights = normal(300, 256)
    package.save_tensors({"w": weights}, "a.gguf")
    loaded = package.load_gguf("a.gguf").tensors["w"].data
    Path("a.gguf").write_bytes(bytes(Path("a.gguf").stat().st_size // 2))
    np.testing.assert_array_equal(loaded, weights)


@pytest.mark.parametrize(
    ("tensors", "metadata", "message"),
    [
        ({"w": np.zeros(2, np.uint8)}, {}, 'tensor "w": GGUF has no tensors of u8'),
        ({"w": package.GgufTensor(np.zeros(19, np.uint8), "q4_0")}, {}, "whole blocks of 18 bytes"),
        ({}, {"k": np.float16(1)}, 'metadata "k".* cannot hold f16'),
        ({}, {"k": np.zeros((2, 2))}, r'metadata "k".*f64\[2,2\]'),
        ({}, {"k": [b"token"]}, 'metadata "k" must be a str, a number or a list'),
        ({}, {"general.alignment": 24}, "power of two"),
        ({}, {"split.count": 2, "split.no": 0, "split.tensors.count": 0}, "one part of a split file"),
        ({}, {"k": [[[[[[[[[1]]]]]]]]]}, "limit is 8"),
    ],
)
def test_what_gguf_cannot_hold_is_refused(tensors, metadata, message):
    with pytest.raises(package.Error, match=message):
        package.save_gguf(tensors, "a.gguf", metadata=metadata)
    assert contents() == {}


# Split files.


@pytest.mark.parametrize("part", PARTS)
def test_any_part_gives_the_whole(part):
    write_everything("whole.gguf")
    write_everything("m.gguf", split_max_tensors=7)
    tensors, metadata = package.load_gguf(part)
    assert package.to_gguf(tensors, metadata=metadata) == Path("whole.gguf").read_bytes()


def test_a_name_with_parts_writes_them():
    metadata = MODEL | {"general.alignment": 64}
    for seed in 0, 9:
        package.save_gguf(some_tensors(seed), PARTS[0], metadata=metadata)
    assert sorted(path.name for path in Path().iterdir()) == PARTS == [str(p) for p in package.gguf_parts(PARTS[1])]
    readers = [gguf.GGUFReader(part) for part in PARTS]
    assert [reader.fields["split.no"].contents() for reader in readers] == [0, 1, 2]
    assert sorted(len(reader.tensors) for reader in readers) == [1, 2, 2]
    for tensor in (tensor for reader in readers for tensor in reader.tensors):
        np.testing.assert_array_equal(tensor.data, some_tensors(9)[tensor.name])
    assert package.load_gguf(PARTS[0]).metadata == metadata


def other_part(tensors, index):
    Path("other").mkdir()
    package.save_gguf(tensors, f"other/{PARTS[0]}")
    Path(f"other/{PARTS[index]}").rename(PARTS[index])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: Path(PARTS[2]).unlink(), "its part m-00003-of-00003.gguf is missing"),
        (lambda: Path(PARTS[2]).write_bytes(Path(PARTS[1]).read_bytes()), "should be part 3 of 3.*but is part 2"),
        (lambda: Path(PARTS[1]).write_bytes(package.to_gguf({})), "but is a whole file"),
        (lambda: Path(PARTS[2]).write_bytes(Path(PARTS[2]).read_bytes()[:-40]), "00003.gguf: .*truncated"),
        (lambda: other_part(some_tensors() | {"u": normal(2)}, 1), "of 6 tensors in all"),
        (lambda: other_part(dict(reversed(some_tensors().items())), 2), "an earlier part has it too"),
        (lambda: Path(PARTS[1]).rename(PARTS[0]), "under a name that ends in -00002-of-00003.gguf"),
    ],
)
def test_parts_that_do_not_belong_together_are_refused(damage, message):
    package.save_gguf(some_tensors(), PARTS[0])
    damage()
    with pytest.raises(package.Error, match=message):
        package.load_gguf(PARTS[0])


def test_a_failure_in_a_later_part_leaves_the_old_parts(cotan):
    package.save_gguf(some_tensors(), PARTS[0])
    package.save_gguf(some_tensors(9) | {"v": normal(4096)}, "large.gguf")
    before = contents()
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (8192, 8192))  # noqa: E731
    assert "File too large" in cotan("convert", "large.gguf", PARTS[0], status=1, preexec_fn=limit).stderr
    assert contents() == before and len(list(Path().iterdir())) == len(before)


def test_a_save_replaces_only_its_own_kind():
    package.save_gguf({}, "model.gguf", metadata=MODEL)
    package.save_tensors(some_tensors(), "data.gguf")
    Path(PARTS[1]).write_text("notes")
    before = contents()
    for path, metadata in ("model.gguf", {}), ("data.gguf", MODEL), (PARTS[0], {}):
        with pytest.raises(package.Error, match="would replace"):
            package.save_gguf(some_tensors(), path, metadata=metadata)
    assert contents() == before


# Damaged and hostile files.


def text(data):
    return struct.pack("<Q", len(data)) + data


def entry(key, kind, value):
    return text(key) + struct.pack("<I", kind) + value


def array(kind, count):
    return struct.pack("<IQ", kind, count)


def listing(name, sizes=(8,), kind=0, offset=0):
    return text(name) + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, kind, offset)


def file(entries=(), tensors=(), version=3, counts=None):
    header = b"GGUF" + struct.pack("<IQQ", version, *(counts or (len(tensors), len(entries))))
    header += b"".join([*entries, *tensors])
    return header + bytes(-len(header) % 32 + 128)


BAD_FILES = {
    "version 1": file(version=1),
    "big-endian": b"GGUF" + struct.pack(">IQQ", 3, 1, 1),
    "tensors, and the limit is 1000000": file(counts=(2**63, 0)),
    "entries and arrays in its metadata, and the limit": file(counts=(0, 2**64 - 1)),
    'metadata "k": truncated or damaged.* more bytes': file([entry(b"k", 8, struct.pack("<Q", 2**64 - 1))]),
    "2305843009213693952 more elements": file([entry(b"k", 9, array(12, 2**61))]),
    "9999999 more elements": file([entry(b"k", 9, array(8, 9999999))]),
    "arrays within each other": file([entry(b"k", 9, array(9, 1) * 100000)]),
    "type is number 13": file([entry(b"k", 13, b"")]),
    'metadata "k": it appears twice': file([entry(b"k", 7, b"\1")] * 2),
    "bytes in a name": file([entry(bytes(5000), 7, b"\1")]),
    "power of two, but is 0": file([entry(b"general.alignment", 4, bytes(4))]),
    "must be a u32, but is string": file([entry(b"general.alignment", 8, text(b"32"))]),
    'has no "split.no"': file([entry(b"split.count", 2, b"\2\0")]),
    r'tensor "a\\x00": it appears twice': file([], [listing(b"a\0"), listing(b"a\0", offset=32)]),
    "9 axes": file([], [listing(b"a", [1] * 9)]),
    "too many elements": file([], [listing(b"a", [2**32, 2**32])]),
    "elements is too large": file([], [listing(b"a", [2**63, 0], Type.Q8_0)]),
    "not whole blocks of q4_0": file([], [listing(b"a", [16, 2], Type.Q4_0)]),
    "type is IQ2_XXS": file([], [listing(b"a", [256], Type.IQ2_XXS)]),
    "type is number 1000": file([], [listing(b"a", kind=1000)]),
    "no multiple of the alignment": file([], [listing(b"a", offset=4)]),
    "132 bytes from offset 0": file([], [listing(b"a", [33])]),
    "the data ends at 128": file([], [listing(b"a", offset=2**64 - 32)]),
    'tensor "b": its data overlaps that of "a"': file([], [listing(b"b", offset=32), listing(b"a", [9])]),
    "not a GGUF file, but a Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_is_refused(message):
    Path("bad.gguf").write_bytes(BAD_FILES[message])
    with pytest.raises(package.Error, match=f"^bad.gguf: .*{message}") as raised:
        package.load_gguf("bad.gguf")
    assert raised.value.kind in (package.ErrorKind.BadFile, package.ErrorKind.Unsupported)


def test_every_other_type_is_refused_by_name():
    for kind in set(Type) - {Type[name] for name in TYPES}:
        with pytest.raises(package.Error, match=f"its type is {kind.name},"):
            package.load_gguf(file([], [listing(b"a", [256], kind)]))


def test_version_2_is_read_and_a_cut_anywhere_is_noticed():
    whole = file([entry(b"k", 9, array(8, 1) + text(b"v"))], [listing(b"a", [32])], version=2)
    assert package.load_gguf(whole).metadata == {"k": ["v"]}
    for size in range(4, len(whole)):
        with pytest.raises(package.Error, match="truncated"):
            package.load_gguf(whole[:size])


# The command.


def test_inspect_lists_metadata_and_tensors(cotan):
    write_everything("a.gguf")
    report = json.loads(cotan("inspect", "a.gguf", "--json").stdout)
    assert {"key": "lists", "type": "array[3]", "value": [[1, 2], ["a"], [[True]]]} in report["metadata"]
    assert {"name": "Q4_K", "type": "q4_k", "shape": [3, 512], "bytes": 864} in report["tensors"]
    assert "q4_k[3,512]" in cotan("inspect", "a.gguf").stdout


def test_text_from_a_file_stays_text(cotan):
    Path("a.gguf").write_bytes(file([entry(b"\x1b[2J", 8, text(b"\x1b]0;\x9b\n"))], [listing(b"\x1b[H")]))
    Path("b.gguf").write_bytes(file([], [listing(b"\x1b[H", kind=99)]))
    shown = cotan("inspect", "a.gguf").stdout + cotan("inspect", "b.gguf", status=1).stderr
    assert shown.count("[H") == 2 and shown.replace("\n", "").isprintable()


def test_convert_copies_splits_and_joins(cotan):
    write_everything("a.gguf", 64)
    cotan("convert", "a.gguf", PARTS[0])
    report = json.loads(cotan("convert", PARTS[0], "b.gguf", "--json").stdout)
    assert Path("b.gguf").read_bytes() == Path("a.gguf").read_bytes()
    assert report["bytes"] == Path("b.gguf").stat().st_size
    assert "would overwrite" in cotan("convert", PARTS[0], PARTS[1], status=2).stderr


def test_convert_says_what_other_formats_lose(cotan):
    weights = normal(4, 64)
    safetensors.numpy.save_file({"w": weights, "ids": np.arange(3)}, "a.safetensors", {"key": "value"})
    cotan("convert", "a.safetensors", "a.gguf", "--quantize", "q8_0")
    assert "1 quantized tensors are written as the f32" in cotan("convert", "a.gguf", "b.safetensors").stderr
    assert "npz holds no metadata" in cotan("convert", "a.gguf", "b.npz").stderr
    assert package.load_tensors("b.safetensors").metadata == {"key": "value"}
    for tensors in safetensors.numpy.load_file("b.safetensors"), np.load("b.npz"):
        np.testing.assert_array_equal(tensors["w"], package.dequantize(package.quantize(weights, "q8_0"), "q8_0"))
        assert tensors["ids"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("model", ["model.gguf", PARTS[0]])
def test_a_model_whose_metadata_became_text_replaces_no_model(cotan, model):
    package.save_gguf(some_tensors(), model, metadata=MODEL)
    cotan("convert", model, "plain.safetensors")
    before = contents()
    assert "would replace a GGUF model" in cotan("convert", "plain.safetensors", model, status=1).stderr
    tensors, metadata = package.load_tensors(model)
    with pytest.raises(package.Error, match="would replace a GGUF model"):
        package.save_tensors(tensors, model, metadata=metadata)
    assert contents() == before
    assert "it is all text" in cotan("convert", "plain.safetensors", "back.gguf").stderr


def test_quantizing_a_model_leaves_what_must_be_floats(cotan):
    shapes = {"up.weight": (2, 256), "down.weight": (2, 96), "odd.weight": (2, 40), "norm.weight": (256,)}
    shapes |= {"ffn_gate_inp.weight": (2, 256), "ssm_a": (2, 256), "token_embd.weight": (2, 256)}
    package.save_gguf({name: normal(*shape) for name, shape in shapes.items()}, "a.gguf", metadata=MODEL)
    report = json.loads(cotan("convert", "a.gguf", "b.gguf", "--quantize", "q4_k", "--json").stdout)
    assert [tensor["type"] for tensor in report["tensors"]] == ["q4_k", "q5_0", "f32", "f32", "f32", "f32", "q6_k"]
    assert package.load_gguf("b.gguf").metadata["general.file_type"] == gguf.LlamaFileType.MOSTLY_Q4_K_S
    assert "nothing to quantize" in cotan("convert", "b.gguf", "c.gguf", "--quantize", "q8_0", status=1).stderr
    assert "already quantized" in cotan("convert", "b.gguf", "c.gguf", "--quantize", "q2_k").stderr


def test_other_verbs_take_numbers_from_gguf_but_no_model(cotan):
    onnx.save(make_model("y = Neg(x)", "float[2, 32] x"), "model.onnx")
    stored = package.GgufTensor(package.quantize(normal(2, 32), "q4_0"), "q4_0")
    package.save_gguf({"x": stored}, "x.gguf")
    cotan("run", "model.onnx", "--input", "x.gguf", "--output", "y.npz", "--device", "cpu")
    np.testing.assert_array_equal(np.load("y.npz")["y"], -np.asarray(stored.numbers()))
    assert "tensors but no model" in cotan("run", "x.gguf", status=1).stderr
    assert "tensors but no model" in cotan("convert", "x.gguf", "x.onnx", status=1).stderr
