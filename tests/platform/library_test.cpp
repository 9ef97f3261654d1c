// Finding and loading libraries at run time.
#include "platform/library.h"

#include <gmock/gmock.h>

#include <filesystem>
#include <fstream>

namespace cotan {
namespace {

using testing::HasSubstr;

TEST(Library, TakesTheFirstFileThatLoads) {
  Library zlib = Library::find({.files = {library_file("cotan_absent"), library_file("z", "1")}});
  const char* (*version)() = zlib["zlibVersion"];
  ASSERT_TRUE(zlib) << zlib.problem();
  EXPECT_EQ(version()[0], '1');
}

TEST(Library, NamesAFunctionThatItLacks) {
  Library zlib = Library::from_system(library_file("z", "1"));
  EXPECT_EQ(zlib["inflateTwice"].address, nullptr);
  EXPECT_FALSE(zlib);
  EXPECT_EQ(zlib.problem(), "is too old to have inflateTwice");
}

TEST(Library, TellsAMissingFileFromOneThatDoesNotLoad) {
  const std::filesystem::path folder = testing::TempDir();
  const Library::Search search{.files = {library_file("cotan_broken*")}, .other_folders = {folder}};
  EXPECT_EQ(Library::find(search).problem(), "was not found");
  EXPECT_EQ(Library::plugin(search.files[0]).problem(), "was not found");

  const std::filesystem::path file = folder / library_file("cotan_broken2");
  std::ofstream(file) << "not a library";
  const Library broken = Library::find(search);
  std::filesystem::remove(file);
  EXPECT_FALSE(broken);
  EXPECT_THAT(broken.problem(), testing::AllOf(HasSubstr("did not load: "), HasSubstr("cotan_broken2")));
}

}  // namespace
}  // namespace cotan
