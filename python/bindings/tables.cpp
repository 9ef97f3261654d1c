// CSV, TSV, JSON Lines and text files, as rows of cells.
#include <cotan/table.h>
#include <nanobind/stl/filesystem.h>

#include "chat.h"

namespace bindings {

void bind_tables(nb::module_& module) {
  COTAN_ENUM(module, TableFormat, "What a `Table` was read from.", Delimited, JsonLines, Text);
  nb::class_<Table>(module, "Table", "Rows of named cells, of which only the places are in memory.")
      .def_prop_ro("path", &Table::path, "Its file.")
      .def_prop_ro("format", &Table::format, "What that holds.")
      .def_prop_ro("remarks", &Table::remarks, "The lines that were passed over, such as a title or a row of totals.")
      .def_prop_ro("columns", &Table::columns, R"(Their names. One that has values but no name is called "".)")
      .def_prop_ro("size", &Table::size, "The number of rows.")
      .def_prop_ro("fingerprint", &Table::fingerprint, "A hash of the contents.")
      .def("__len__", &Table::size)
      .def(
          "find", [](const Table& self, const std::string& column) { return self.find(column); }, "column"_a,
          "Its index, if any. Letter case and spaces count only where they tell two columns apart.")
      .def(
          "column", [](const Table& self, const std::string& name) { return self.column(name); }, "name"_a,
          "The same, or an error that lists the columns.")
      .def("row", &Table::row, "index"_a, ReleasesGil(),
           "A cell for each column. Of JSON, a string is its text, null is empty, and anything else is its JSON.")
      .def("place", &Table::place, "index"_a, R"(Such as "reviews.csv, line 12".)")
      .def_static(
          "is_number", [](const std::string& cell) { return Table::is_number(cell); }, "cell"_a,
          "Whether a cell is a number under some decimal mark.")
      .def(
          "number",
          [](const Table& self, const std::string& cell, int64_t index, size_t column) {
            return self.number(cell, index, column);
          },
          "cell"_a, "index"_a, "column"_a, "A cell of that row as a number, by this file's decimal mark.")
      .def(
          "messages",
          [](const Table& self, const std::string& cell, int64_t index) { return self.messages(cell, index); },
          "cell"_a, "index"_a, "A cell of that row as a conversation.");
  module.def(
      "load_table",
      [](Like<Path> path, const std::string& encoding, Like<Strings> expected) {
        return without_gil(load_table, *path, TableOptions{encoding, *expected});
      },
      "path"_a, nb::kw_only(), "encoding"_a = "", "expected"_a = Strings(),
      "Reads CSV, TSV, JSON Lines or a text. The `expected` columns tell the header from a title above it.");
  module.def(
      "is_table_file", [](Like<Path> path) { return is_table_file(*path); }, "path"_a,
      "Whether its extension is one that `load_table` reads.");
}

}  // namespace bindings
