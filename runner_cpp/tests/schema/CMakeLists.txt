# tests/runtime/test_schemas.py and benchmarks/schema_speed.py run the driver.
add_executable(qnn_llama_schema_driver driver.cpp)
target_link_libraries(qnn_llama_schema_driver PRIVATE qnn_llama_core)
target_compile_options(qnn_llama_schema_driver PRIVATE -O1)
