# Somebody else's project. It uses an installed cotan, or with COTAN_REPOSITORY builds one as part of itself.
cmake_minimum_required(VERSION 3.22)
project(consumer LANGUAGES CXX)

if(COTAN_REPOSITORY)
  include(FetchContent)
  FetchContent_Declare(cotan GIT_REPOSITORY ${COTAN_REPOSITORY} GIT_TAG main)
  FetchContent_MakeAvailable(cotan)
else()
  find_package(cotan 0.1 REQUIRED)
endif()

add_executable(consumer main.cpp)
target_link_libraries(consumer PRIVATE cotan::cotan)
