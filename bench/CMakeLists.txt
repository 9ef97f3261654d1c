if(TARGET cotan_verbs)
  add_executable(cotan_bench_training training.cpp)
  target_link_libraries(cotan_bench_training PRIVATE cotan_verbs)
endif()
