file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(cotan_cli ${sources})
target_link_libraries(cotan_cli PRIVATE cotan::cotan CLI11::CLI11 fmt::fmt nlohmann_json::nlohmann_json)
# These two are all templates of CLI11 and nlohmann-json, which take far longer to optimise than they ever run.
set_source_files_properties(main.cpp json.cpp PROPERTIES COMPILE_OPTIONS -O0)

file(RELATIVE_PATH to_library ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(cotan_cli PROPERTIES OUTPUT_NAME cotan
                      INSTALL_RPATH $<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>/${to_library})
install(TARGETS cotan_cli)
