set(template evaluate.cpp filters.cpp methods.cpp printing.cpp rendering.cpp text.cpp tree.cpp value.cpp)
list(TRANSFORM template PREPEND ../template/)
add_library(qnn_llama_text STATIC
  added.cpp bpe.cpp chat.cpp chat_layouts.cpp forgotten_calls.cpp tables.cpp tokenizer.cpp
  unicode.cpp utf8.cpp words.cpp ${template})
# A rendering takes far less than a token does, and -O3 would double the time to compile these.
set_source_files_properties(${template} chat_layouts.cpp PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-Os>)
set_target_properties(qnn_llama_text PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_link_libraries(qnn_llama_text PUBLIC qnn_llama_base)
