# The tests that use threads, under ThreadSanitizer. They need their own copy of the library, which is kept quick to
# build: it has no ONNX, and only the CPU's kernels are optimised.
get_target_property(sources cotan_objects SOURCES)
list(FILTER sources EXCLUDE REGEX "/src/formats/onnx/")
file(GLOB tests CONFIGURE_DEPENDS tests/runtime/*_test.cpp)
add_executable(cotan_thread_tests ${sources} ${tests} tests/backends/cpu/thread_pool_test.cpp
               tests/train/parallel_test.cpp tests/support/testing.cpp)
target_include_directories(cotan_thread_tests PRIVATE tests $<TARGET_PROPERTY:cotan_objects,INCLUDE_DIRECTORIES>)
target_compile_definitions(cotan_thread_tests PRIVATE $<TARGET_PROPERTY:cotan_objects,COMPILE_DEFINITIONS>)
target_compile_options(cotan_thread_tests PRIVATE -fsanitize=thread -O0 -g1)
target_link_options(cotan_thread_tests PRIVATE -fsanitize=thread)
get_target_property(libraries cotan_objects LINK_LIBRARIES)
target_link_libraries(cotan_thread_tests PRIVATE ${libraries} GTest::gmock_main)

list(FILTER sources INCLUDE REGEX "/src/backends/cpu/(kernels|fused)/")
set_source_files_properties(${sources} PROPERTIES COMPILE_OPTIONS -O1)
