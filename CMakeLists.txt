cmake_minimum_required(VERSION 3.22)
project(cotan VERSION 0.1.0 DESCRIPTION "An ML compiler and runtime that trains" LANGUAGES C CXX)

option(COTAN_BUILD_COMMAND "Build the cotan command" ${PROJECT_IS_TOP_LEVEL})
option(COTAN_BUILD_TESTS "Build the tests, examples and benchmarks" OFF)
set(COTAN_SANITIZE "" CACHE STRING "Sanitizers to build with, as for -fsanitize")

if(PROJECT_IS_TOP_LEVEL)
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
  if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
  endif()
  set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

include(GNUInstallDirs)
include(cmake/dependencies.cmake)

add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -Wno-sign-compare)
if(COTAN_SANITIZE)
  add_compile_options(-fsanitize=${COTAN_SANITIZE} -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=${COTAN_SANITIZE})
endif()

# The tests link these objects directly, which lets them reach what the shared library hides.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
list(FILTER sources EXCLUDE REGEX "/src/backends/mlx/module/")
# A checkpoint's hash of its model's graph is decisive only for the source that computed it.
file(GLOB_RECURSE headers CONFIGURE_DEPENDS src/*.h)
add_custom_command(OUTPUT source_hash.cpp DEPENDS cmake/hash_sources.cmake ${sources} ${headers} VERBATIM
                   COMMAND ${CMAKE_COMMAND} -DFOLDER=${PROJECT_SOURCE_DIR}/src -DOUTPUT=source_hash.cpp
                           -P ${PROJECT_SOURCE_DIR}/cmake/hash_sources.cmake)

# Most of the code only describes work: it reads files, builds graphs or writes kernels for a GPU. Optimised for size, it
# also builds faster. The exceptions loop over elements, or run for each node or each call.
set(describing_sources ${sources})
list(FILTER describing_sources INCLUDE REGEX "/src/(backends/(coreml|cuda|mlx|webgpu)|codegen|data|fitting|formats|models|ops|text/jinja|train|tuning)/")
foreach(busy "backends/(cuda|webgpu)/(executable|pool|queue|work)" "data/(csv_records|numerals|prepare_picture|resampling)"
             "formats/(file|npy)" "ops/(block_formats|encoding|forest|host_factors|host_matrices|scale_search|unit_roots)"
             "ops/(binary|building|convolution|family|indexing|matmul|op|reductions|rewrite|unary|views)"
             "train/(batches|dataset|finite)")
  list(FILTER describing_sources EXCLUDE REGEX "/src/${busy}\\.cpp$")
endforeach()
list(REMOVE_ITEM sources ${describing_sources})
add_library(cotan_describing OBJECT ${describing_sources})
target_compile_options(cotan_describing PRIVATE $<$<CONFIG:Release>:-Os>)
add_library(cotan_objects OBJECT ${sources} ${CMAKE_CURRENT_BINARY_DIR}/source_hash.cpp)
target_sources(cotan_objects INTERFACE $<TARGET_OBJECTS:cotan_describing>)

# Parsing these would be a third of the build. <fmt/format.h> is slower precompiled than not.
set(common_headers <algorithm> <any> <array> <atomic> <cmath> <cstring> <deque> <filesystem> <functional> <map> <memory>
                   <memory_resource> <mutex> <numeric> <optional> <set> <span> <string> <unordered_map> <variant>
                   <vector> <fmt/core.h>)
foreach(part cotan_objects cotan_describing)
  target_include_directories(${part} PUBLIC include src)
  target_compile_definitions(${part} PRIVATE COTAN_VERSION="${PROJECT_VERSION}")
  target_precompile_headers(${part} PRIVATE ${common_headers})
  # With -Bsymbolic-functions below, the library's calls of its own public functions are direct, or inlined.
  target_compile_options(${part} PRIVATE $<$<PLATFORM_ID:Linux>:-fno-semantic-interposition>)
  target_link_libraries(${part} PUBLIC eigen::eigen fmt::fmt hwy::hwy minizip::minizip nlohmann_json::nlohmann_json
                        pcre2::pcre2 protozero::protozero utf8proc::utf8proc xxhash::xxhash
                        csv::csv exif::exif spng::spng turbojpeg::turbojpeg Iconv::Iconv Threads::Threads ${CMAKE_DL_LIBS})
endforeach()
# GCC vectorises loops of unknown length only at -O3.
set_source_files_properties(src/data/resampling.cpp PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>
                            SKIP_PRECOMPILE_HEADERS ON)

add_library(cotan SHARED)
add_library(cotan::cotan ALIAS cotan)
target_link_libraries(cotan PRIVATE cotan_objects)
target_include_directories(cotan PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                        $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_features(cotan PUBLIC cxx_std_20)
if(NOT APPLE)  # hidden visibility does not reach the standard library's templates
  target_link_options(cotan PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map LINKER:-Bsymbolic-functions)
  set(only_entry_point LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/module_exports.map)
endif()
if(NOT SKBUILD)  # a wheel has no links, so each versioned name would be another copy
  set_target_properties(cotan PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
endif()
include(cmake/coreml.cmake)
include(cmake/mlx.cmake)

if((COTAN_BUILD_COMMAND OR SKBUILD) AND EXISTS ${PROJECT_SOURCE_DIR}/hub)
  add_subdirectory(hub)
endif()
if(COTAN_BUILD_COMMAND AND EXISTS ${PROJECT_SOURCE_DIR}/cli)
  add_subdirectory(cli)
endif()
if((COTAN_BUILD_TESTS AND NOT COTAN_SANITIZE AND NOT CMAKE_CROSSCOMPILING) OR SKBUILD)
  add_subdirectory(python)
endif()
if(COTAN_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
  foreach(folder examples bench)
    if(EXISTS ${PROJECT_SOURCE_DIR}/${folder}/CMakeLists.txt)
      add_subdirectory(${folder})
    endif()
  endforeach()
endif()
include(cmake/install.cmake)
