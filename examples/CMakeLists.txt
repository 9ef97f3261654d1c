# Each example is one file on the public headers. ctest runs each in a short form.
function(cotan_example name source)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE cotan::cotan ${ARGN})
  target_compile_options(${name} PRIVATE -O0)  # the library does the work
endfunction()

cotan_example(dit_block dit_block.cpp)
add_test(NAME example_dit_block COMMAND dit_block)

cotan_example(fashion_mnist fashion_mnist.cpp ZLIB::ZLIB)
add_test(NAME example_fashion_mnist COMMAND fashion_mnist --short)
set_tests_properties(example_fashion_mnist PROPERTIES SKIP_REGULAR_EXPRESSION "install dataset-fashion-mnist")

cotan_example(fit_transistor fit_transistor.cpp)
add_test(NAME example_fit_transistor COMMAND fit_transistor)

find_path(stb_INCLUDE_DIR stb_image.h PATH_SUFFIXES stb)
if(stb_INCLUDE_DIR)
  cotan_example(new_head new_head.cpp)
  target_include_directories(new_head SYSTEM PRIVATE ${stb_INCLUDE_DIR})
  cotan_example(new_head_files ${PROJECT_SOURCE_DIR}/tests/examples/new_head_files.cpp)
  add_test(NAME example_new_head_files COMMAND new_head_files classifier.onnx images)
  add_test(NAME example_new_head COMMAND new_head classifier.onnx images tuned.onnx)
  set_tests_properties(example_new_head_files PROPERTIES FIXTURES_SETUP new_head)
  set_tests_properties(example_new_head PROPERTIES FIXTURES_REQUIRED new_head
                       PASS_REGULAR_EXPRESSION "held-out accuracy 100%\nsaved")
else()
  message(WARNING "stb_image.h is not installed (libstb-dev), so the new_head example is skipped")
endif()

# `make test-models` runs this one.
cotan_example(contrastive ${PROJECT_SOURCE_DIR}/tests/models/contrastive.cpp)

# tests/python/test_jobs.py runs this one.
cotan_example(tune tune.cpp)
