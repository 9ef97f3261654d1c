# Installs the library and its headers, with the files that find_package(cotan) reads.
include(CMakePackageConfigHelpers)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/cotan)
install(TARGETS cotan EXPORT cotan)
install(DIRECTORY include/cotan TYPE INCLUDE)
install(EXPORT cotan NAMESPACE cotan:: FILE cotan-config.cmake DESTINATION ${package_folder})
write_basic_package_version_file(cotan-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/cotan-config-version.cmake DESTINATION ${package_folder})

# A wheel carries the shared libraries that not every system has, with their licences, and looks for them in lib/.
# Where they were fetched instead of found, they are linked statically and there is nothing to carry.
if(SKBUILD AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
  set_property(TARGET cotan APPEND PROPERTY INSTALL_RPATH $ORIGIN)
  install(CODE [[
    file(GET_RUNTIME_DEPENDENCIES LIBRARIES $<TARGET_FILE:cotan> RESOLVED_DEPENDENCIES_VAR carried
         PRE_INCLUDE_REGEXES "^lib(csv|exif|fmt|hwy|minizip|pcre2-8|spng|turbojpeg|utf8proc)\\." PRE_EXCLUDE_REGEXES ".")
    foreach(library IN LISTS carried)
      file(REAL_PATH ${library} contents)
      cmake_path(GET library FILENAME soname)
      file(INSTALL ${contents} DESTINATION ${CMAKE_INSTALL_PREFIX}/lib RENAME ${soname})
      string(REGEX REPLACE "([0-9])\\.so\\." "\\1-" debian_package ${soname})
      string(REPLACE ".so." "" debian_package ${debian_package})
      file(INSTALL /usr/share/doc/${debian_package}/copyright DESTINATION ${CMAKE_INSTALL_PREFIX}/lib OPTIONAL
           RENAME ${debian_package}.copyright)
    endforeach()
  ]])
endif()
