# The module that downloads hf: names. The command and the Python package load it from beside the library.
find_package(CURL 7.85 QUIET)
find_package(OpenSSL QUIET COMPONENTS Crypto)
if(NOT CURL_FOUND OR NOT OpenSSL_FOUND)
  message(WARNING "hf: names will not work: downloading needs libcurl 7.85 and OpenSSL, with their headers")
  return()
endif()

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(cotan_hub MODULE ${sources})
target_compile_definitions(cotan_hub PRIVATE COTAN_VERSION="${PROJECT_VERSION}")
target_compile_options(cotan_hub PRIVATE -O0)  # it waits for the network and for OpenSSL
target_link_libraries(cotan_hub PRIVATE cotan::cotan CURL::libcurl OpenSSL::Crypto fmt::fmt nlohmann_json::nlohmann_json)
target_link_options(cotan_hub PRIVATE ${only_entry_point})
set_target_properties(cotan_hub PROPERTIES SUFFIX .so INSTALL_RPATH $<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>)
install(TARGETS cotan_hub DESTINATION ${CMAKE_INSTALL_LIBDIR})
