# Writes OUTPUT, a C++ file whose kSourceHash stands for the contents of the files in FOLDER.
file(GLOB_RECURSE files ${FOLDER}/*.cpp ${FOLDER}/*.h)
set(hashes "")
foreach(file IN LISTS files)
  file(SHA1 ${file} hash)
  string(APPEND hashes ${hash})
endforeach()
string(SHA1 hash "${hashes}")
file(WRITE ${OUTPUT} "namespace cotan {\nextern const char* const kSourceHash = \"${hash}\";\n}\n")
