# tests/test_tokenizer.py and tests/test_chat.py run the driver.
add_executable(qnn_llama_text_driver driver.cpp)
target_link_libraries(qnn_llama_text_driver PRIVATE qnn_llama_text)

add_executable(qnn_llama_text_fuzz fuzz.cpp)
target_link_libraries(qnn_llama_text_fuzz PRIVATE qnn_llama_text)
add_test(NAME text_fuzz COMMAND qnn_llama_text_fuzz)
