add_subdirectory(schema)
add_subdirectory(text)

add_executable(qnn_llama_tests check.cpp toy_model.cpp
  extras_test.cpp schema_test.cpp
  file_test.cpp fuzz_test.cpp generator_test.cpp parts_test.cpp rescorer_test.cpp sampler_test.cpp
  guesser_test.cpp request_test.cpp session_test.cpp splitter_test.cpp text_request_test.cpp)
target_link_libraries(qnn_llama_tests PRIVATE qnn_llama_core)
target_compile_definitions(qnn_llama_tests PRIVATE
  GOLDEN_PTE="${PROJECT_SOURCE_DIR}/../tests/golden/format1.pte")
# Optimizing the tests takes longer than running them.
target_compile_options(qnn_llama_tests PRIVATE -O1)
add_test(NAME core COMMAND qnn_llama_tests)
