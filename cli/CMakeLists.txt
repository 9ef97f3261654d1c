# Everything but main() is a library, which the benchmarks use too.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/main\\.cpp$")

# The demo learns from the docs. They go into a file of their own, so that an edit to them rebuilds nothing else.
file(GLOB docs CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/README*.md ${PROJECT_SOURCE_DIR}/docs/*.md)
add_custom_command(OUTPUT built_in_text.cpp DEPENDS embed_text.cmake ${docs} VERBATIM
                   COMMAND ${CMAKE_COMMAND} "-DFILES=${docs}" -DOUTPUT=built_in_text.cpp
                           -P ${CMAKE_CURRENT_SOURCE_DIR}/embed_text.cmake)

add_library(cotan_verbs STATIC ${sources} ${CMAKE_CURRENT_BINARY_DIR}/built_in_text.cpp)
target_include_directories(cotan_verbs INTERFACE .)
target_precompile_headers(cotan_verbs PRIVATE ${common_headers})
target_link_libraries(cotan_verbs PUBLIC cotan::cotan fmt::fmt PRIVATE CLI11::CLI11 nlohmann_json::nlohmann_json)
# These two are all templates of CLI11 and nlohmann-json, which take far longer to optimise than they ever run.
set_source_files_properties(command_line.cpp json.cpp PROPERTIES COMPILE_OPTIONS -O0 SKIP_PRECOMPILE_HEADERS ON)

add_executable(cotan_cli main.cpp)
target_link_libraries(cotan_cli PRIVATE cotan_verbs)
if(TARGET cotan_hub)
  add_dependencies(cotan_cli cotan_hub)
endif()
file(RELATIVE_PATH to_library ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(cotan_cli PROPERTIES OUTPUT_NAME cotan
                      INSTALL_RPATH $<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>/${to_library})
install(TARGETS cotan_cli)
