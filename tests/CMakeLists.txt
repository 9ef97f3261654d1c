# One program holds every C++ test. It is not optimised: the library does the work, and the build is much shorter.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *_test.cpp support/*.cpp conformance/table.cpp)
add_executable(cotan_tests ${sources})
target_include_directories(cotan_tests PRIVATE .)
target_compile_options(cotan_tests PRIVATE -O0)
target_link_libraries(cotan_tests PRIVATE cotan_objects GTest::gmock_main)
add_test(NAME cotan_tests COMMAND cotan_tests --gtest_brief=1)

add_executable(export_conformance conformance/export.cpp conformance/table.cpp)
target_include_directories(export_conformance PRIVATE .)
target_compile_options(export_conformance PRIVATE -O0)
target_link_libraries(export_conformance PRIVATE cotan_objects)
