# One program holds every C++ test. It is not optimised: the library does the work, and the build is much shorter.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *_test.cpp support/*.cpp fuzz/targets.cpp)
file(GLOB table CONFIGURE_DEPENDS conformance/table.cpp conformance/*_rows.cpp)
add_executable(cotan_tests ${sources} ${table})
target_include_directories(cotan_tests PRIVATE .)
target_compile_options(cotan_tests PRIVATE -O0)
target_precompile_headers(cotan_tests PRIVATE ${common_headers} <gmock/gmock.h>)
# After a precompiled header, GCC's pragmas for instruction sets take an unoptimised file for an optimised one.
set_source_files_properties(backends/cpu/kernels/vector_math_test.cpp backends/cpu/kernels/double_math_test.cpp
                            PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
target_link_libraries(cotan_tests PRIVATE cotan_objects GTest::gmock_main)
if(TARGET cotan_mlx)
  add_dependencies(cotan_tests cotan_mlx)
endif()
set_source_files_properties(support/replay_runner.cpp fuzz/replay_test.cpp backends/cuda/other_cards_test.cpp
                            PROPERTIES COMPILE_DEFINITIONS COTAN_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
if(COTAN_SANITIZE)
  set_source_files_properties(support/allocations.cpp PROPERTIES COMPILE_DEFINITIONS COTAN_SANITIZED)
endif()
add_test(NAME cotan_tests COMMAND cotan_tests --gtest_brief=1)
# Off a Mac, naming `ane` has each package that it compiles replayed through coremltools.
add_test(NAME coreml_replay COMMAND ${CMAKE_COMMAND} -E env COTAN_TEST_DEVICE=ane $<TARGET_FILE:cotan_tests>
         --gtest_brief=1 "--gtest_filter=Scenario*:Rules.*:MixedPrecision.*:Table/*.EveryDevice*:Table/*.Decomposed*:Table/*.Other*")

# The tests' wheels bring libraries that are loaded at run time. Through this link, all that is built here finds them.
file(GLOB site_packages ${PROJECT_SOURCE_DIR}/.venv/test/lib/python3*/site-packages)
foreach(folder IN LISTS site_packages)
  file(MAKE_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY})
  file(CREATE_LINK ${folder} ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/site-packages SYMBOLIC)
endforeach()

add_executable(export_conformance conformance/export.cpp ${table})
target_include_directories(export_conformance PRIVATE .)
target_compile_options(export_conformance PRIVATE -O0)
target_link_libraries(export_conformance PRIVATE cotan_objects)

# Elsewhere the fuzzer is only compiled, so that it is linted and cannot rot.
add_library(cotan_fuzz_targets OBJECT fuzz/fuzzer.cpp fuzz/targets.cpp)
target_include_directories(cotan_fuzz_targets PRIVATE .)
target_compile_options(cotan_fuzz_targets PRIVATE $<$<CONFIG:Release>:-O0>)
target_link_libraries(cotan_fuzz_targets PRIVATE cotan_objects)
if(COTAN_SANITIZE MATCHES fuzzer)
  add_executable(cotan_fuzz)
  target_link_libraries(cotan_fuzz PRIVATE cotan_fuzz_targets cotan_objects -fsanitize=fuzzer)
endif()

# The CPU kernels and their tests alone, which cross-compile in a minute or two. The linker drops the functions that
# would need the rest of the library.
if(CMAKE_CROSSCOMPILING)
  set(src ${PROJECT_SOURCE_DIR}/src)
  file(GLOB kernel_tests CONFIGURE_DEPENDS backends/cpu/kernels/*_test.cpp)
  file(GLOB kernel_sources CONFIGURE_DEPENDS ${src}/backends/cpu/kernels/*.cpp)
  list(APPEND kernel_sources ${src}/backends/cpu/platform.cpp ${src}/backends/cpu/pool.cpp ${src}/backends/cpu/team.cpp
       ${src}/backends/cpu/thread_pool.cpp ${src}/backends/cpu/thread_ranges.cpp ${src}/ir/elements.cpp
       ${src}/ir/fail.cpp ${src}/ir/format.cpp ${src}/ir/stowage.cpp ${src}/ir/types.cpp ${src}/ops/block_formats.cpp
       ${src}/platform/system.cpp ${src}/platform/topology.cpp)
  add_executable(cotan_kernel_tests ${kernel_tests} ${kernel_sources})
  target_include_directories(cotan_kernel_tests PRIVATE . ${src} ${PROJECT_SOURCE_DIR}/include)
  target_compile_options(cotan_kernel_tests PRIVATE -ffunction-sections -fdata-sections)
  set_source_files_properties(${kernel_tests} PROPERTIES COMPILE_OPTIONS -O0)
  target_link_libraries(cotan_kernel_tests PRIVATE fmt::fmt hwy::hwy GTest::gmock_main Threads::Threads)
  target_link_options(cotan_kernel_tests PRIVATE LINKER:--gc-sections)
endif()
