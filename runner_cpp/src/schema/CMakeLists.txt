add_library(qnn_llama_schema STATIC
  compiler.cpp constraint.cpp document.cpp json_matcher.cpp lexers.cpp reply_matcher.cpp schema.cpp
  vocabulary.cpp)
target_link_libraries(qnn_llama_schema PUBLIC qnn_llama_text qnn_llama_base)
