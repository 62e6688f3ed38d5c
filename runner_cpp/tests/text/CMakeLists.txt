# tests/text/test_tokenizer.py runs the driver.
add_executable(qnn_llama_text_driver driver.cpp)
target_link_libraries(qnn_llama_text_driver PRIVATE qnn_llama_text)

add_executable(qnn_llama_text_fuzz fuzz.cpp)
target_link_libraries(qnn_llama_text_fuzz PRIVATE qnn_llama_text)
add_test(NAME text_fuzz COMMAND qnn_llama_text_fuzz)

add_executable(qnn_llama_template_fuzz template_fuzz.cpp)
target_link_libraries(qnn_llama_template_fuzz PRIVATE qnn_llama_text)
target_compile_options(qnn_llama_template_fuzz PRIVATE -O0)
add_test(NAME template_fuzz
  COMMAND qnn_llama_template_fuzz ${PROJECT_SOURCE_DIR}/../tests/golden/format2-chat.json)
