# The module that links MLX. It is built where MLX's headers and library are found, and loaded at run time.
option(COTAN_BUILD_MLX "Build the mlx device, if MLX is found" ON)

file(STRINGS ${PROJECT_SOURCE_DIR}/requirements/test.txt mlx_pin REGEX "^mlx")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" mlx_pin "${mlx_pin}")

# Sets mlx_folder to the first installation of the pinned version: MLX_ROOT, a Python's package, or the system's.
function(cotan_find_mlx)
  set(folders ${MLX_ROOT} $ENV{MLX_ROOT})
  foreach(python IN ITEMS ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/.venv/test/bin/python python3)
    execute_process(COMMAND ${python} -c "import mlx; print(*mlx.__path__, sep=';')" OUTPUT_VARIABLE found
                    OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
    list(APPEND folders ${found})
  endforeach()
  foreach(folder IN LISTS folders CMAKE_PREFIX_PATH CMAKE_SYSTEM_PREFIX_PATH)
    if(NOT EXISTS ${folder}/include/mlx/version.h OR NOT EXISTS ${folder}/lib/libmlx${CMAKE_SHARED_LIBRARY_SUFFIX})
      continue()
    endif()
    file(STRINGS ${folder}/include/mlx/version.h lines REGEX "define MLX_VERSION_(MAJOR|MINOR|PATCH) ")
    string(REGEX MATCHALL "[0-9]+" numbers "${lines}")
    list(JOIN numbers . version)
    if(version STREQUAL mlx_pin)
      set(mlx_folder ${folder} PARENT_SCOPE)
      return()
    endif()
    message(STATUS "Passing over MLX ${version} in ${folder}: the mlx device needs ${mlx_pin}")
  endforeach()
endfunction()

if(COTAN_BUILD_MLX)
  cotan_find_mlx()
endif()

set(mlx_definitions COTAN_MLX_VERSION="${mlx_pin}" COTAN_MLX_BUILD="${PROJECT_VERSION}/${mlx_pin}"
                    COTAN_MLX_MODULE="libcotan_mlx${CMAKE_SHARED_MODULE_SUFFIX}")
set_property(SOURCE src/backends/mlx/loader.cpp PROPERTY COMPILE_DEFINITIONS ${mlx_definitions}
             COTAN_HAS_MLX=$<TARGET_EXISTS:cotan_mlx>)
if(NOT mlx_folder)
  message(STATUS "MLX ${mlx_pin} was not found, so this build has no mlx device")
  return()
endif()

file(GLOB module_sources CONFIGURE_DEPENDS src/backends/mlx/module/*.cpp)
add_library(cotan_mlx MODULE ${module_sources})
target_compile_definitions(cotan_mlx PRIVATE ${mlx_definitions})
target_include_directories(cotan_mlx PRIVATE include src)
target_include_directories(cotan_mlx SYSTEM PRIVATE ${mlx_folder}/include
                           $<TARGET_PROPERTY:fmt::fmt,INTERFACE_INCLUDE_DIRECTORIES>)
# It links MLX and nothing of cotan's, which the linker checks. It has no path to MLX either: the library loads that
# first, to check its version.
target_link_libraries(cotan_mlx PRIVATE ${mlx_folder}/lib/libmlx${CMAKE_SHARED_LIBRARY_SUFFIX})
target_link_options(cotan_mlx PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--no-undefined> ${only_entry_point})
set_target_properties(cotan_mlx PROPERTIES SKIP_BUILD_RPATH ON)
add_dependencies(cotan cotan_mlx)
install(TARGETS cotan_mlx DESTINATION ${CMAKE_INSTALL_LIBDIR})
