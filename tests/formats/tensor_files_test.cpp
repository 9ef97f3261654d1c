// Tensor files and the writing of whole files. test_command.py holds them against NumPy's own.
#include "cotan/tensor_files.h"

#include <gtest/gtest.h>
#include <sys/resource.h>

#include <csignal>
#include <cstring>

#include "formats/file.h"
#include "support/testing.h"

namespace cotan {
namespace {

namespace fs = std::filesystem;

class Files : public ::testing::Test {
 protected:
  Files() : folder_(fs::temp_directory_path() / ("cotan é " + std::to_string(getpid()))) { create_directory(folder_); }
  ~Files() override { remove_all(folder_); }
  std::string path(const char* name) const { return folder_ / name; }
  std::string text(const char* name) const { return std::string(text_of(read_file(path(name)).bytes)); }
  ptrdiff_t file_count() const { return std::distance(fs::directory_iterator(folder_), {}); }

 private:
  fs::path folder_;
};

#define EXPECT_ERROR(kind, statement, part) EXPECT_TRUE(testing::fails_with(part, [&] { statement; }, ErrorKind::kind))

TEST_F(Files, ALargeOneIsReadWholeThoughInPieces) {
  const Tensor values = Tensor::normal({(13 << 18) + 5}, 1);
  save_tensors({{{"x", values}}}, path("large.safetensors"));
  EXPECT_TRUE(
      std::ranges::equal(load_tensors(path("large.safetensors")).tensors.at("x").data<float>(), values.data<float>()));
}

TensorFile every_type() {
  TensorFile file;
  const Tensor values(std::vector<float>{0, 1, 2, 3, 100, 5}, {3, 2});
  for (int i = 0; i <= static_cast<int>(DType::U64); ++i) {
    const auto dtype = static_cast<DType>(i);
    if (dtype != DType::BF16) file.tensors["/layer.é/" + to_string(dtype)] = values.cast(dtype);
  }
  file.tensors["scalar"] = Tensor::full({}, 7);
  file.tensors["empty"] = Tensor::zeros({2, 0});
  return file;
}

void expect_same(const TensorFile& found, const TensorFile& expected) {
  ASSERT_EQ(found.tensors.size(), expected.tensors.size());
  for (const auto& [name, tensor] : expected.tensors) {
    EXPECT_EQ(found.tensors.at(name).type(), tensor.type()) << name;
    EXPECT_EQ(found.tensors.at(name).to_vector<double>(), tensor.to_vector<double>()) << name;
    EXPECT_FALSE(found.tensors.at(name).is_writable());
  }
}

std::string npy(const std::string& dict, const std::string& data = "") {
  return std::string("\x93NUMPY\1\0", 8) + std::string{static_cast<char>(dict.size()), 0} + dict + data;
}

std::string safetensors(const std::string& header, size_t data_size) {
  return static_cast<char>(header.size()) + std::string(7, 0) + header + std::string(data_size, 0);
}

TEST_F(Files, EveryTypeSurvivesEveryFormat) {
  const TensorFile file = every_type();
  expect_same(load_tensors(to_npz(file)), file);
  expect_same(load_tensors(to_safetensors(file)), file);
  for (const char* name : {"all.npz", "all.safetensors"}) {
    save_tensors(file, path(name));
    expect_same(load_tensors(path(name)), file);
    expect_same(load_tensors(path(name), {.map_files = true}), file);
  }
  for (const auto& [name, tensor] : file.tensors) {
    save_npy(tensor, path("one.npy"));
    expect_same({{{"file", load_npy(path("one.npy"))}, {"bytes", load_npy(to_npy(tensor))}}},
                {{{"file", tensor}, {"bytes", tensor}}});
  }
  EXPECT_TRUE(load_tensors(to_npz({})).tensors.empty());
  EXPECT_TRUE(load_tensors(to_safetensors({})).tensors.empty());
}

TEST_F(Files, OnlySafetensorsHoldsMetadataAndBf16) {
  const TensorFile file{{{"w", Tensor::full({3}, 1.5, DType::BF16)}}, {{"step", "7 \"é\""}}};
  const TensorFile loaded = load_tensors(to_safetensors(file));
  expect_same(loaded, file);
  EXPECT_EQ(loaded.metadata, file.metadata);
  EXPECT_ERROR(InvalidArgument, save_tensors(file, path("w.npz")), "use safetensors");
  EXPECT_ERROR(InvalidArgument, save_tensors(file, path("w.bin")), ".npz, .safetensors or .gguf");
  EXPECT_EQ(file_count(), 0);
}

TEST_F(Files, OnlyAMappedTensorSeesItsFileChange) {
  for (const char* name : {"a.npz", "a.safetensors"}) {
    save_tensors({{{"odd", Tensor::full({3}, 1, DType::U8)}, {"x", Tensor::full({2}, int{'A'}, DType::I64)}}},
                 path(name));
    const Tensor copied = load_tensors(path(name)).tensors.at("x");
    const Tensor mapped = load_tensors(path(name), {.map_files = true}).tensors.at("x");
    FILE* file = std::fopen(path(name).c_str(), "r+");
    std::fseek(file, text(name).find(std::string("A\0\0\0\0\0\0\0", 8)), SEEK_SET);
    std::fputc('B', file);
    std::fclose(file);
    EXPECT_EQ(copied.data<int64_t>()[0], 'A');
    EXPECT_EQ(mapped.data<int64_t>()[0], 'B');
  }
  EXPECT_ERROR(BadFile, load_tensors(path("a.npz")), "a.npz: entry \"x\": it is damaged");
}

TEST_F(Files, ABadNpyIsNamedForWhatItIs) {
  const auto with = [](const char* descr, const char* shape, const std::string& data = "") {
    return npy(std::string("{'descr': ") + descr + ", 'fortran_order': False, 'shape': " + shape + "}", data);
  };
  const std::pair<std::string, const char*> cases[] = {
      {"", "an empty file"},
      {"version https://git-lfs.github.com/spec/v1\n", "a Git LFS pointer"},
      {"\x80\x04\x95 pickled", "a Python pickle"},
      {with("'|O'", "(2,)"), "Python objects"},
      {with("'<U3'", "(2,)"), "strings"},
      {with("[('a', '<f4')]", "(2,)"), "structured"},
      {with("'<f4'", "(2,)", "1234"), "truncated: f32[2] needs 8 bytes, but there are 4"},
      {with("'<f4'", "(100000, 100000, 1000)"), "truncated"},
      {with("'<f4'", "(4294967296, 4294967296)"), "bad.npy: "},
      {with("'<f4'", "(-1,)"), "bad.npy: "},
      {with("'<f4'", "(1 1)"), "malformed"},
      {npy("{'descr': '<f4'}"), "malformed"},
  };
  for (const auto& [contents, part] : cases) {
    write_file(path("bad.npy"), bytes_of(contents));
    EXPECT_ERROR(BadFile, load_npy(path("bad.npy")), part);
  }
  EXPECT_ERROR(Unsupported, load_npy(bytes_of(with("'<f4'", "(1,1,1,1,1,1,1,1,1)", "1234"))), "rank is above");
  EXPECT_ERROR(BadFile, load_npy(path("absent.npy")), "absent.npy: cannot open: No such file");
  EXPECT_ERROR(BadFile, load_npy(path("")), "Is a directory");
  EXPECT_ERROR(BadFile, load_npy(to_npz(every_type())), "but an npz file");
  EXPECT_ERROR(BadFile, load_tensors(to_npy(Tensor::zeros({}))), "but an npy file");
}

TEST(TensorFiles, AnyNonzeroByteIsTrue) {
  const std::string file = npy("{'descr': '|b1', 'fortran_order': False, 'shape': (3,)}", {0, 1, 7});
  EXPECT_EQ(std::memcmp(load_npy(bytes_of(file)).raw(), "\0\1\1", 3), 0);
}

TEST(TensorFiles, ASafetensorsHeaderMustDescribeItsDataExactly) {
  const std::string a = R"("a":{"dtype":"U8","shape":[2],"data_offsets":[0,2]})";
  const std::tuple<std::string, size_t, const char*> cases[] = {
      {"{" + a + "}", 1, "truncated"},
      {"{" + a + "}", 3, "belong to no tensor"},
      {"{" + a + R"(,"b":{"dtype":"U8","shape":[2],"data_offsets":[0,2]}})", 2, "the entry before it ends at 2"},
      {R"({"a":{"dtype":"F32","shape":[2],"data_offsets":[0,2]}})", 2, "entry \"a\": truncated: f32[2] needs 8 bytes"},
      {R"({"a":{"dtype":"F8_E5M2","shape":[],"data_offsets":[0,1]}})", 1, "F8_E5M2"},
      {R"({"a":{"dtype":"U8","shape":[-1],"data_offsets":[0,1]}})", 1, "other than a size"},
      {R"({"a":3})", 0, "no \"dtype\""},
      {R"({"__metadata__":{"a":3}})", 0, "not a string"},
      {R"({"a":)", 0, "not valid JSON"},
  };
  for (const auto& [header, data_size, part] : cases) {
    const std::string file = safetensors(header, data_size);
    EXPECT_ERROR(BadFile, load_tensors(bytes_of(file)), part);
  }
}

TEST(TensorFiles, ATruncatedFileIsRefusedAndADamagedOneNeverCrashes) {
  const TensorFile small{{{"a", Tensor::full({2}, 1)}, {"b", Tensor::full({1, 3}, 2, DType::I16)}}};
  for (std::vector<std::byte> bytes : {to_npz(small), to_safetensors(small)}) {
    for (size_t at = 0; at < bytes.size(); ++at) {
      EXPECT_ERROR(BadFile, load_tensors(std::span(bytes).first(at)), "in memory: ");
      bytes[at] = ~bytes[at];
      try {
        load_tensors(bytes);
      } catch (const Error& error) {
        EXPECT_EQ(error.kind(), ErrorKind::BadFile) << error.what();
      }
      bytes[at] = ~bytes[at];
    }
  }
}

TEST_F(Files, AnAbandonedOrKilledWriteLeavesTheOldFile) {
  write_file(path("f"), bytes_of("old"));
  FileWriter(path("f")).write(bytes_of("new"));
  EXPECT_EQ(file_count(), 1);
  const auto write_and_die = [&] {
    FileWriter file(path("f"));
    file.write(bytes_of("new"));
    std::raise(SIGKILL);
  };
  EXPECT_EXIT(write_and_die(), ::testing::KilledBySignal(SIGKILL), "");
  EXPECT_EQ(text("f"), "old");
}

TEST_F(Files, AFullDiskLeavesTheOldFile) {
  const TensorFile large{{{"x", Tensor::zeros({100'000})}}};
  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit full{1000, usual.rlim_max};
  for (const char* name : {"f.npz", "f.safetensors"}) {
    save_tensors({{{"old", Tensor::zeros({1})}}}, path(name));
    const std::string old = text(name);
    setrlimit(RLIMIT_FSIZE, &full);
    const auto refused = testing::fails_with(
        path(name) + ": cannot write: File too large", [&] { save_tensors(large, path(name)); }, ErrorKind::BadFile);
    setrlimit(RLIMIT_FSIZE, &usual);
    EXPECT_TRUE(refused);
    EXPECT_EQ(text(name), old);
  }
  EXPECT_EQ(file_count(), 2);
}

TEST_F(Files, AMappedFileThatIsCutShortIsAnErrorAndNoSignal) {
  write_file(path("f"), bytes_of(std::string(100'000, 'x')));
  const auto cut_and_count = [&](const FileContents& file) {
    fs::resize_file(path("f"), 10);
    return std::ranges::count(text_of(file.bytes), 'x');
  };
  EXPECT_ERROR(BadFile, read_watched(path("f"), cut_and_count), "f: it changed while it was being read");
}

TEST_F(Files, AWriteKeepsLinksAndPermissions) {
  write_file(path("target"), bytes_of("old"));
  fs::permissions(path("target"), fs::perms::owner_read | fs::perms::owner_write);
  fs::create_symlink("target", path("link"));
  write_file(path("link"), bytes_of("new"));
  EXPECT_TRUE(fs::is_symlink(path("link")));
  EXPECT_EQ(text("target"), "new");
  EXPECT_EQ(fs::status(path("target")).permissions(), fs::perms::owner_read | fs::perms::owner_write);
  EXPECT_ERROR(BadFile, write_file(path("absent/f"), {}), "absent/f: cannot write: No such file");
}

}  // namespace
}  // namespace cotan
