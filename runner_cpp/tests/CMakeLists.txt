add_subdirectory(schema)
add_subdirectory(text)

file(GLOB sources CONFIGURE_DEPENDS *.cpp requests/*.cpp)
add_executable(qnn_llama_tests ${sources})
target_include_directories(qnn_llama_tests PRIVATE .)
target_link_libraries(qnn_llama_tests PRIVATE qnn_llama_core)
target_compile_definitions(qnn_llama_tests PRIVATE
  GOLDEN_PTE="${PROJECT_SOURCE_DIR}/../tests/golden/format1.pte")
# Optimizing the tests takes longer than running them.
target_compile_options(qnn_llama_tests PRIVATE -O1)
add_test(NAME core COMMAND qnn_llama_tests)
