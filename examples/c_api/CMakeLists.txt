# cmake -S examples/c_api -B build/c_api -DCMAKE_PREFIX_PATH=<where qnn_llama is installed>
cmake_minimum_required(VERSION 3.20)
project(chat C)

find_package(qnn_llama CONFIG REQUIRED)
add_executable(chat chat.c)
target_link_libraries(chat PRIVATE qnn_llama::qnn_llama)
