# The Core ML backend writes packages on every system. On Apple's, one Objective-C++ file runs them too.
if(APPLE)
  enable_language(OBJCXX)
  set(runner ${PROJECT_SOURCE_DIR}/src/backends/coreml/system_runner.mm)
  target_sources(cotan_objects PRIVATE ${runner})
  set_source_files_properties(${runner} PROPERTIES COMPILE_OPTIONS "-fobjc-arc;-fvisibility=hidden")
  set_target_properties(cotan_objects PROPERTIES OBJCXX_STANDARD 20)
  target_link_libraries(cotan_objects PUBLIC "-framework CoreML" "-framework Foundation")
endif()
