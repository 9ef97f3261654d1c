// Importers for the ops that look values up among keys: encoders of labels and categories, maps, and counts of n-grams.
#include "formats/onnx/import/key_table.h"
#include "formats/onnx/import/ops/ml.h"
#include "formats/onnx/import/ports.h"
#include "formats/onnx/import/prepared.h"
#include "formats/onnx/import/strings.h"
#include "formats/onnx/stored_strings.h"

namespace cotan::onnx {
namespace {

/// A list of numbers, [count], or of strings, [count, width]. Null if the attribute is absent.
Tensor list_in(const Call& op, std::string_view name) {
  const Attribute* list = op.node.find(name);
  if (!list) return {};
  if (!list->tensors.empty()) {
    const StoredTensor& stored = list->tensors[0];
    return stored.type == ElementType::String ? stored_strings(stored.strings)
                                              : stored.value.reshape({stored.value.element_count()});
  }
  if (name.find("string") != std::string_view::npos) return stored_strings(op.texts(name));
  if (name.find("float") != std::string_view::npos) return {op.reals(name), {std::ssize(list->floats)}};
  return {op.ints(name), {std::ssize(list->ints)}};
}

bool has_strings(const Tensor& list) { return list.shape().rank() == 2; }

/// The one of these attributes that is there.
Tensor one_list_in(const Call& op, std::initializer_list<std::string_view> names) {
  Tensor found;
  for (const std::string_view name : names) {
    const Tensor list = list_in(op, name);
    op.check(!found || !list || found.shape()[0] == 0 || list.shape()[0] == 0, "\"{}\" is one list too many", name);
    if (list && (!found || found.shape()[0] == 0)) found = list;
  }
  op.check(static_cast<bool>(found), "it has no \"{}\" or the like", *names.begin());
  return found;
}

/// Each element's place among the keys, or their count.
Value places_of_input(const Call& op, const KeyTable& keys, bool keys_are_strings) {
  return keys.find(keys_are_strings ? strings_input(op, 0) : op[0]);
}

struct Mapping {
  Mapping(const Call& op, const Tensor& keys, Tensor values, Tensor fallback)
      : keys(keys), key_type(keys.type()), values(std::move(values).frozen()), fallback(std::move(fallback).frozen()) {
    op.check(keys.shape()[0] == this->values.shape()[0], "it has {} keys and {} values", keys.shape()[0],
             this->values.shape()[0]);
    op.check(this->fallback.shape()[0] == 1 && has_strings(this->fallback) == has_strings(this->values),
             "its default is not one of its values' type");
  }

  Item apply(const Call& op) const {
    const bool takes_strings = key_type.shape.rank() == 2;
    op.check(takes_strings || (is_float(key_type.dtype) ? op[0].dtype() == key_type.dtype : is_integer(op[0].dtype())),
             "its keys are {}, unlike its input", key_type.dtype);
    const Value places = places_of_input(op, keys, takes_strings);
    const Value own = op.graph.constant(values), other = cast(op.graph.constant(fallback), own.dtype());
    if (!has_strings(values)) return gather(concat({own, other}), places);
    const int64_t width = std::max(own.shape()[1], other.shape()[1]);
    return as_strings(gather(concat({with_width(own, width), with_width(other, width)}), places));
  }

  KeyTable keys;
  TensorType key_type;
  Tensor values, fallback;
};

Tensor default_for(const Call& op, const Tensor& values) {
  if (Tensor given = list_in(op, "default_tensor")) return given;
  if (has_strings(values)) return stored_strings({op.text("default_string", "_Unused")});
  if (is_float(values.dtype())) return Tensor({op.real("default_float", -0.0)}, {1}).cast(values.dtype());
  return Tensor({op.integer("default_int64", -1)}, {1});
}

/// Strings to integers or back, whichever the input asks for.
Mapping two_way_mapping(const Call& op, Tensor strings, Tensor integers) {
  if (!op.item(0).strings) std::swap(strings, integers);
  return {op, strings, integers, default_for(op, integers)};
}

Mapping read_label_encoder(const Call& op) {
  if (op.opset < 2) {
    const Tensor classes = one_list_in(op, {"classes_strings"});
    return two_way_mapping(op, classes, {all_axes(classes.shape()[0]), {classes.shape()[0]}});
  }
  const Tensor values = one_list_in(op, {"values_int64s", "values_floats", "values_strings", "values_tensor"});
  return {op, one_list_in(op, {"keys_int64s", "keys_floats", "keys_strings", "keys_tensor"}), values,
          default_for(op, values)};
}

Items label_encoder(const Call& op) {
  return {prepared(op, [&] { return read_label_encoder(op); }).apply(op)};
}

Items category_mapper(const Call& op) {
  const auto read = [&] {
    return two_way_mapping(op, one_list_in(op, {"cats_strings"}), one_list_in(op, {"cats_int64s"}));
  };
  return {prepared(op, read).apply(op)};
}

Value one_hot_encoder(const Call& op) {
  const auto& [keys, takes_strings] = prepared(op, [&] {
    const Tensor categories = one_list_in(op, {"cats_int64s", "cats_strings"});
    return std::pair(KeyTable(categories), has_strings(categories));
  });
  const Value places = places_of_input(op, keys, takes_strings);
  if (op.flag("zeros", true)) return one_hot(places, keys.size());
  // The place of an unknown category is out of range, and the error then shows this name.
  const NameScope named(op.graph, op.node.display_name() + ", which was given an unknown category");
  return one_hot(gather(op.constant(all_axes(keys.size())), places), keys.size());
}

/// The maps have crossed the boundary as this very matrix.
Value dict_vectorizer(const Call& op) {
  op.check(static_cast<bool>(op.item(0).maps), "its input must be a map");
  const Port* port = op.source().boundary.find(op.node.inputs[0]);
  if (!port || port->keys != keys_of(op.node)) op.refuse("its map must be an input that has no other vocabulary");
  return op.item(0).maps;
}

/// The map's columns are its own keys in order, or for a sparse one all those below `max_map`.
Value cast_map(const Call& op) {
  const Value& values = op.item(0).maps;
  op.check(static_cast<bool>(values), "its input must be a map");
  const Port* port = op.source().boundary.find(op.node.inputs[0]);
  if (!port || port->keys != keys_of(op.node)) op.refuse("its map must be an input that nothing reads by other keys");
  if (op.choice("map_form", {"DENSE", "SPARSE"}) == 1) {
    const int64_t count = op.integer("max_map", 1);
    op.check(count > 0 && count <= kMostSparseKeys, "max_map must be from 1 to {}, not {}", kMostSparseKeys, count);
  }
  return cast(values, op.choice("cast_to", {"TO_FLOAT", "TO_INT64"}) == 0 ? DType::F32 : DType::I64);
}

Items zip_map(const Call& op) {
  Item maps;
  maps.maps = samples_of(op);
  const int64_t classes = class_count(op);
  op.check(maps.maps.shape()[1] == classes, "it has {} labels for {} scores", classes, maps.maps.shape()[1]);
  return {maps};
}

/// The n-grams that a vectorizer counts. A string's number is its last place in the pool.
struct Grams {
  struct OfLength {
    int64_t length;
    KeyTable keys;
    Ints columns;  ///< For each key, and then one past the result for everything else.
  };
  std::optional<KeyTable> words;
  std::vector<OfLength> lengths;
  int64_t columns = 0;
};

Grams read_grams(const Call& op) {
  Grams grams;
  Ints pool = op.ints("pool_int64s"), starts = op.ints("ngram_counts");
  if (const Strings words = op.texts("pool_strings"); !words.empty()) {
    grams.words.emplace(stored_strings(words));
    std::unordered_map<std::string_view, int64_t> numbers;
    for (int64_t place = 0; place < std::ssize(words); ++place) numbers[words[place]] = place;
    pool.clear();
    for (const std::string& word : words) pool.push_back(numbers.at(word));
  }
  const Ints columns = op.ints("ngram_indexes");
  op.check(!starts.empty() && !columns.empty(), "it has no n-grams");
  const auto [least, greatest] = std::ranges::minmax(columns);
  op.check(least >= 0 && greatest < INT32_MAX, "ngram_indexes goes from {} to {}", least, greatest);
  grams.columns = greatest + 1;
  starts.push_back(std::ssize(pool));
  op.check(starts[0] >= 0 && std::ranges::is_sorted(starts), "ngram_counts must rise, within the pool");
  for (int64_t n = 1, first = 0; n < std::ssize(starts); ++n) {
    const int64_t count = (starts[n] - starts[n - 1]) / n;
    op.check(first + count <= std::ssize(columns), "ngram_indexes has too few entries");
    Ints own(columns.begin() + first, columns.begin() + first + count);
    own.push_back(grams.columns);
    first += count;
    if (count == 0 || n < op.integer("min_gram_length") || n > op.integer("max_gram_length")) continue;
    const Tensor keys(Ints(pool.begin() + starts[n - 1], pool.begin() + starts[n]), {count, n});
    grams.lengths.push_back({n, KeyTable(keys), std::move(own)});
  }
  return grams;
}

/// [rows, places, n]: each run of n tokens in `x`, with any even spacing up to the node's limit. Null if there is none.
Value runs_of(const Call& op, const Value& x, int64_t n) {
  const int64_t length = x.shape()[1], skips = n == 1 ? 0 : op.integer("max_skip_count");
  Values runs;
  for (int64_t gap = 1; gap - 1 <= skips && (n - 1) * gap < length; ++gap) {
    const Value places = op.graph.iota({length - (n - 1) * gap, 1}) + op.graph.iota({n}) * gap;
    runs.push_back(gather(x, places, 1));
  }
  return runs.empty() ? Value() : concat(runs, 1);
}

Value term_frequencies(const Call& op) {
  const Grams& grams = prepared(op, [&] { return read_grams(op); });
  const Value tokens = grams.words ? grams.words->find(strings_input(op, 0)) : cast(op[0], DType::I64);
  const Value x = with_rank(tokens, 2);
  Value y = op.graph.full({x.shape()[0], grams.columns + 1}, 0);
  for (const auto& [n, keys, columns] : grams.lengths) {
    const Value runs = runs_of(op, x, n);
    if (!runs) continue;
    const Value found = gather(op.constant(columns), keys.find(runs));
    y = scatter_along(y, found, op.graph.full(found.shape(), 1), 1, ScatterMode::Add);
  }
  y = slice(y, 1, {0, grams.columns});
  const size_t mode = op.choice("mode", {"TF", "IDF", "TFIDF"});
  if (mode == 1) y = minimum(y, 1);
  if (const Value weights = floats(op, "weights"); weights && mode > 0) y = y * weights;
  return tokens.rank() == 1 ? squeeze(y, {0}) : y;
}

constexpr Importer kImporters[] = {
    {"CastMap", cast_map, "x", "cast_to map_form max_map", kMlDomain},
    {"CategoryMapper", category_mapper, "x", "cats_int64s cats_strings default_int64 default_string", kMlDomain},
    {"DictVectorizer", dict_vectorizer, "x", "int64_vocabulary string_vocabulary", kMlDomain},
    {"LabelEncoder", label_encoder, "x",
     "classes_strings default_float default_int64 default_string default_tensor keys_floats keys_int64s keys_strings "
     "keys_tensor values_floats values_int64s values_strings values_tensor",
     kMlDomain},
    {"OneHotEncoder", one_hot_encoder, "x", "cats_int64s cats_strings zeros", kMlDomain},
    {"TfIdfVectorizer", term_frequencies, "x",
     "max_gram_length max_skip_count min_gram_length mode ngram_counts ngram_indexes pool_int64s pool_strings weights"},
    {"ZipMap", zip_map, "x", "classlabels_int64s classlabels_strings", kMlDomain},
};

}  // namespace

Importers encoder_importers() { return kImporters; }

}  // namespace cotan::onnx
