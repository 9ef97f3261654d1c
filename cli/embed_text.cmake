# Writes OUTPUT, a C++ file whose built_in_text() gives the contents of FILES.
set(text "")
foreach(file IN LISTS FILES)
  file(READ ${file} contents)
  string(APPEND text "${contents}\n")
endforeach()
file(WRITE ${OUTPUT} "namespace cotan::cli {\nconst char* built_in_text() { return R\"built_in(${text})built_in\"; }\n}\n")
