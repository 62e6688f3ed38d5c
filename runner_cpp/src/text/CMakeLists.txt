add_library(qnn_llama_text STATIC
  added.cpp bpe.cpp chat.cpp tables.cpp tokenizer.cpp unicode.cpp utf8.cpp words.cpp)
set_target_properties(qnn_llama_text PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_link_libraries(qnn_llama_text PUBLIC qnn_llama_base)
