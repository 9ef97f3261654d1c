# Installs the library and its headers, with the files that find_package(cotan) reads.
include(CMakePackageConfigHelpers)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/cotan)
install(TARGETS cotan EXPORT cotan)
install(DIRECTORY include/cotan TYPE INCLUDE)
install(EXPORT cotan NAMESPACE cotan:: FILE cotan-config.cmake DESTINATION ${package_folder})
write_basic_package_version_file(cotan-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/cotan-config-version.cmake DESTINATION ${package_folder})
