# The Python package. A development build leaves it ready to import from python/ in the build folder.
if(NOT Python_EXECUTABLE AND EXISTS ${PROJECT_SOURCE_DIR}/.venv/test/bin/python)
  set(Python_EXECUTABLE ${PROJECT_SOURCE_DIR}/.venv/test/bin/python)
endif()
find_package(Python 3.10 QUIET COMPONENTS Interpreter Development.Module)
if(Python_FOUND)
  execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                  OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  find_package(nanobind 3.1 CONFIG QUIET)
endif()
if(NOT nanobind_FOUND)
  set(severity WARNING)
  if(SKBUILD)
    set(severity FATAL_ERROR)
  endif()
  message(${severity} "The Python package cannot be built: it needs Python 3.10 with its headers, and nanobind 3.1")
  return()
endif()

file(GLOB sources CONFIGURE_DEPENDS bindings/*.cpp)
nanobind_add_module(cotan_python NB_SUPPRESS_WARNINGS ${sources})
target_link_libraries(cotan_python PRIVATE cotan::cotan)
target_precompile_headers(cotan_python PRIVATE <nanobind/nanobind.h> ${common_headers})
target_link_options(cotan_python PRIVATE ${only_entry_point})
if(TARGET cotan_hub)
  add_dependencies(cotan_python cotan_hub)
endif()
set(package ${CMAKE_CURRENT_BINARY_DIR}/cotan)
set_target_properties(cotan_python PROPERTIES OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${package}
                      INSTALL_RPATH $<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>/${CMAKE_INSTALL_LIBDIR})

file(GLOB files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/cotan cotan/*.py cotan/*.pyi cotan/py.typed)
file(MAKE_DIRECTORY ${package})
foreach(file IN LISTS files)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/cotan/${file} ${package}/${file} SYMBOLIC)
endforeach()

# The stubs are kept with the sources, where editors and mypy find them without a build. A test says when to run this.
add_custom_target(cotan_stubs DEPENDS cotan_python WORKING_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}
                  COMMAND ${Python_EXECUTABLE} -m nanobind.stubgen --quiet --module cotan._core
                          --output-file ${CMAKE_CURRENT_SOURCE_DIR}/cotan/_core.pyi)

if(SKBUILD)
  install(TARGETS cotan_python DESTINATION .)
endif()
