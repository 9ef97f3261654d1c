// Raw data as a model's batches, and the preprocessing that makes them.
#include <cotan/examples.h>
#include <nanobind/stl/pair.h>

#include "conversions.h"

namespace bindings {
namespace {

using NumberColumns = std::vector<NumberColumn>;
using Tensors = COTAN_TYPED("dict[str, cotan._core.Tensor]");

void bind_number_column(nb::module_& module) {
  nb::class_<NumberColumn>(module, "NumberColumn", "A column, which the model sees as `(x - mean) / deviation`.")
      .def(nb::init<std::string, double, double>(), "name"_a, "mean"_a = 0.0, "deviation"_a = 1.0)
      .def_ro("name", &NumberColumn::name)
      .def_ro("mean", &NumberColumn::mean)
      .def_ro("deviation", &NumberColumn::deviation)
      .def("__eq__",
           [](const NumberColumn& self, nb::handle other) {
             return nb::isinstance<NumberColumn>(other) && self == nb::cast<const NumberColumn&>(other);
           })
      .def("__repr__", [](const NumberColumn& self) {
        return nb::str("NumberColumn({!r}, {}, {})").format(self.name, self.mean, self.deviation);
      });
}

void define_preprocessing(Preprocessing* self, std::optional<Tokenizer> tokenizer, int64_t max_length, bool lowers_case,
                          std::optional<PictureSettings> pictures, Like<Strings> text_columns,
                          NumberColumns number_columns, std::optional<Like<Objective>> objective, NumberColumns targets,
                          Strings labels, bool is_multi_label) {
  new (self) Preprocessing{.tokenizer = std::move(tokenizer),
                           .max_length = max_length,
                           .lowers_case = lowers_case,
                           .pictures = pictures,
                           .text_columns = *text_columns,
                           .number_columns = std::move(number_columns),
                           .objective = objective ? std::optional(**objective) : std::nullopt,
                           .targets = std::move(targets),
                           .labels = std::move(labels),
                           .is_multi_label = is_multi_label};
}

void bind_preprocessing(nb::module_& module) {
  COTAN_ENUM(module, Objective, "What a model learns to give.", Classes, Numbers, Pairs, NextToken);
  bind_number_column(module);
  nb::class_<Preprocessing>(module, "Preprocessing",
                            "How raw data becomes a model's inputs, and what its outputs mean. It is saved with it.")
      .def("__init__", define_preprocessing, nb::kw_only(), "tokenizer"_a = nb::none(), "max_length"_a = 0,
           "lowers_case"_a = false, "pictures"_a = nb::none(), "text_columns"_a = nb::tuple(),
           "number_columns"_a = nb::tuple(), "objective"_a = nb::none(), "targets"_a = nb::tuple(),
           "labels"_a = nb::tuple(), "is_multi_label"_a = false,
           "What is left out is settled by the data that the model is first trained on.")
      .def_ro("tokenizer", &Preprocessing::tokenizer)
      .def_ro("max_length", &Preprocessing::max_length, "In tokens. Longer rows are cut. 0 is no limit.")
      .def_ro("lowers_case", &Preprocessing::lowers_case, "Before the tokenizer.")
      .def_ro("pictures", &Preprocessing::pictures)
      .def_ro("text_columns", &Preprocessing::text_columns)
      .def_ro("number_columns", &Preprocessing::number_columns, "Those that feed a model without text.")
      .def_ro("objective", &Preprocessing::objective)
      .def_ro("targets", &Preprocessing::targets, "For classes there is one, and only its name counts.")
      .def_ro("labels", &Preprocessing::labels, "By class.")
      .def_ro("is_multi_label", &Preprocessing::is_multi_label, "Whether each label is a yes or no of its own.");
}

Tensors batch_of(const Examples& self, Like<Ints> examples) {
  nb::dict tensors;
  for (const auto& [name, value] : without_gil(&Examples::batch, self, *examples))
    tensors[nb::cast(name)] = value.tensor;
  return {tensors};
}

void bind_examples_class(nb::module_& module) {
  const BatchOptions usual;
  const EpochStart first;
  nb::class_<Examples>(module, "Examples",
                       "Checked data, which is read again for each batch. It is immutable and safe to share between "
                       "threads.")
      .def("__len__", &Examples::size)
      .def_prop_ro("size", &Examples::size)
      .def_prop_ro("preprocessing", &Examples::preprocessing, nb::rv_policy::copy,
                   "The model's, completed from the data: the objective, the columns and the labels.")
      .def_prop_ro("remarks", &Examples::remarks, "For the user, such as how many rows were cut for length.")
      .def_prop_ro("table", &Examples::table, nb::rv_policy::copy, "The table that they were read from, if any.")
      .def("split", &Examples::split, "share"_a, "seed"_a = 0, ReleasesGil(),
           "These, less a share of them, and that share, which is empty if none can be spared.\n"
           "Classes keep their proportions and never lose their last example. Equal inputs stay on one side.")
      .def(
          "batches", [](const Examples& self, int64_t size, bool augments) { return self.batches({size, augments}); },
          "size"_a = usual.size, nb::kw_only(), "augments"_a = usual.augments, ReleasesGil(),
          "For `Trainer.fit`. Texts are grouped by length into a few shapes, and a decoder's are packed.\n"
          "Targets are under \"labels\". `augments` crops and flips pictures at random.")
      .def(
          "order",
          [](const Examples& self, int64_t size, int64_t epoch, uint64_t seed, bool shuffle, int64_t skip) {
            return self.order({size}, {epoch, seed, shuffle, skip});
          },
          "size"_a = usual.size, "epoch"_a = first.epoch, nb::kw_only(), "seed"_a = first.seed,
          "shuffle"_a = first.shuffle, "skip"_a = first.skip, ReleasesGil(),
          "Which examples each of an epoch's batches has: in the order of its rows, unless they are packed.")
      .def("batch", batch_of, "examples"_a,
           "These examples as one batch, with a row for each, or for each text of a pair.")
      .def("place", &Examples::place, "example"_a, "An example's file, and its line.")
      .def("__repr__", [](const Examples& self) { return nb::str("<Examples size={}>").format(self.size()); });
}

Examples load(Like<Path> path, const Pipeline& model, Like<Strings> text, Like<Strings> features, Like<Strings> target,
              std::optional<Like<Objective>> objective, std::optional<int64_t> max_length, const std::string& encoding,
              bool has_targets, bool is_for_evaluation) {
  return without_gil(load_examples, *path, model,
                     DataOptions{.text = *text,
                                 .features = *features,
                                 .target = *target,
                                 .objective = objective ? std::optional(**objective) : std::nullopt,
                                 .max_length = max_length,
                                 .encoding = encoding,
                                 .has_targets = has_targets,
                                 .is_for_evaluation = is_for_evaluation});
}

}  // namespace

void bind_examples(nb::module_& module) {
  bind_preprocessing(module);
  bind_examples_class(module);
  module.def("load_examples", load, "path"_a, "model"_a, nb::kw_only(), "text"_a = nb::tuple(),
             "features"_a = nb::tuple(), "target"_a = nb::tuple(), "objective"_a = nb::none(),
             "max_length"_a = nb::none(), "encoding"_a = "", "has_targets"_a = true, "is_for_evaluation"_a = false,
             "Reads a table, JSON Lines, a text file, or a folder of pictures with a subfolder for each class.\n"
             "`text`, `features` and `target` name columns. What is left out follows from the model and the data.\n"
             "For evaluation the model's objective, labels and statistics stand, and another label is an error.");
  module.def("examples_of_texts", examples_of_texts, "texts"_a, "model"_a, ReleasesGil(), "Texts to be answered.");
  module.def(
      "examples_of_pictures",
      [](const std::vector<Like<Path>>& given, const Pipeline& model) {
        std::vector<Path> files;
        for (const Like<Path>& file : given) files.push_back(*file);
        return without_gil(examples_of_pictures, files, model);
      },
      "files"_a, "model"_a, "Pictures to be answered.");
}

}  // namespace bindings
