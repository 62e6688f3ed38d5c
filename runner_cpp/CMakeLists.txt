cmake_minimum_required(VERSION 3.28)
# This folder lies beside the Python package in a checkout, and inside it in a wheel.
file(GLOB package ../llm/__init__.py ../__init__.py)
file(STRINGS ${package} version REGEX "^__version__")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version}")
project(qnn_llama VERSION ${version} LANGUAGES CXX)

option(QNN_LLAMA_CORE_ONLY "Build neither the library nor the command" OFF)
option(QNN_LLAMA_TESTS "Build the tests and the benchmark, with warnings as errors" OFF)
option(QNN_LLAMA_JNI "Build the JNI library, where there is an NDK or a JDK" ${QNN_LLAMA_TESTS})
option(QNN_LLAMA_SANITIZE "Build with ASan and UBSan" OFF)
set(EXECUTORCH_ROOT "$ENV{EXECUTORCH_ROOT}" CACHE PATH "Where ExecuTorch is installed, for files with ops on the CPU")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
# A user's newer compiler may find new warnings, which should not stop an install.
set(CMAKE_COMPILE_WARNING_AS_ERROR ${QNN_LLAMA_TESTS})
add_compile_options(-Wall -Wextra)
if(QNN_LLAMA_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=address,undefined)
endif()
if(MSVC)
  message(FATAL_ERROR "Install a wheel from `make wheels`: the runner for Windows is built by zig.")
endif()
if(ANDROID)
  # Newer phones have pages of 16 KB, and r27 is the first NDK that supports them.
  if(ANDROID_NDK_MAJOR LESS 27)
    message(FATAL_ERROR "This NDK is r${ANDROID_NDK_MAJOR}, and the runner needs r27 or newer.")
  endif()
  add_link_options(LINKER:-z,max-page-size=16384,-z,common-page-size=16384)
endif()

# Adds the sources in these folders of src to a target. A folder compiles as one unit, in under half
# the time of its files, so no two of them may define the same name.
function(add_folders target)
  foreach(folder ${ARGN})
    file(GLOB found CONFIGURE_DEPENDS src/${folder}/*.cpp)
    list(FILTER found EXCLUDE REGEX "/(chat_ids|cpu_methods|no_executorch)\\.cpp$")  # named below
    string(MAKE_C_IDENTIFIER ${folder} unit)
    set_source_files_properties(${found} PROPERTIES UNITY_GROUP ${unit})
    target_sources(${target} PRIVATE ${found})
  endforeach()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
endfunction()

add_library(qnn_llama_base STATIC)
if(WIN32)
  add_folders(qnn_llama_base base base/os base/os/windows)
else()
  add_folders(qnn_llama_base base base/os base/os/posix)
endif()
target_include_directories(qnn_llama_base PUBLIC include src)
target_link_libraries(qnn_llama_base PUBLIC ${CMAKE_DL_LIBS})

add_library(qnn_llama_text STATIC)
add_folders(qnn_llama_text tokenizer history prompt jinja)
target_link_libraries(qnn_llama_text PUBLIC qnn_llama_base)
# GCC takes the files of a unit for headers, in which a class may have no member of a file-local type.
set_source_files_properties(src/prompt/chat.cpp src/prompt/chat_layouts.cpp
  PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# A rendering takes far less than a token does, and -O3 would double the time to compile these.
if(CMAKE_BUILD_TYPE STREQUAL Release)
  file(GLOB jinja src/jinja/*.cpp)
  set_source_files_properties(${jinja} src/prompt/chat_layouts.cpp PROPERTIES COMPILE_OPTIONS -Os)
endif()

add_library(qnn_llama_core STATIC)
add_folders(qnn_llama_core file engine generate masks schema schema/compile schema/strings reply
  openai responses session readout self_test)
target_link_libraries(qnn_llama_core PUBLIC qnn_llama_text qnn_llama_base)
# A seed must draw the same tokens on ARM, where compilers fuse a product and a sum by default.
set_source_files_properties(src/generate/noise.cpp src/generate/sampler.cpp
  PROPERTIES COMPILE_OPTIONS -ffp-contract=off)

if(QNN_LLAMA_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(bench)
endif()
if(QNN_LLAMA_CORE_ONLY)
  return()
endif()

add_library(qnn_llama SHARED)
add_folders(qnn_llama api backend)
add_library(qnn_llama::qnn_llama ALIAS qnn_llama)
target_include_directories(qnn_llama INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
target_link_libraries(qnn_llama PRIVATE qnn_llama_core)
if(WIN32)
  set_target_properties(qnn_llama PROPERTIES PREFIX "" IMPORT_PREFIX "" IMPORT_SUFFIX .lib)
else()
  # It must stay loaded, since QNN keeps a pointer to our logger, and ExecuTorch one to our op.
  target_link_options(qnn_llama PRIVATE -pthread
    LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map LINKER:-z,nodelete,-z,defs)
endif()

include(cmake/ExecuTorch.cmake)
if(TARGET qnn_llama_executorch)
  add_subdirectory(custom_ops)
  target_sources(qnn_llama PRIVATE src/backend/cpu_methods.cpp)
  target_link_libraries(qnn_llama PRIVATE qnn_llama_custom_ops)
else()
  target_sources(qnn_llama PRIVATE src/backend/no_executorch.cpp)
endif()

if(QNN_LLAMA_JNI)
  add_subdirectory(android)
endif()

add_library(qnn_llama_cli OBJECT)
add_folders(qnn_llama_cli cli)
target_compile_definitions(qnn_llama_cli PRIVATE QNN_LLAMA_VERSION="${PROJECT_VERSION}")
target_link_libraries(qnn_llama_cli PUBLIC qnn_llama qnn_llama_text qnn_llama_base)
add_executable(qnn_llama_runner)
target_link_libraries(qnn_llama_runner PRIVATE qnn_llama_cli)
if(NOT WIN32)
  target_link_options(qnn_llama_cli PUBLIC -pthread)
  # The library is checked for undefined symbols as it is linked. A cross linker would look for
  # ExecuTorch's libraries again, and not find them.
  target_link_options(qnn_llama_runner PRIVATE LINKER:--allow-shlib-undefined)
endif()

# The same command as a library: `llm.run --backend sim` calls its main() in Python's process.
if(NOT CMAKE_CROSSCOMPILING)
  add_library(qnn_llama_command MODULE)
  target_link_libraries(qnn_llama_command PRIVATE qnn_llama_cli)
  add_dependencies(qnn_llama_runner qnn_llama_command)
  set_target_properties(qnn_llama_command PROPERTIES INSTALL_RPATH "$ORIGIN")
  install(TARGETS qnn_llama_command LIBRARY DESTINATION lib)

  # Export checks a chat template with this.
  add_executable(qnn_llama_chat_ids src/prompt/chat_ids.cpp)
  target_link_libraries(qnn_llama_chat_ids PRIVATE qnn_llama_text)
  add_dependencies(qnn_llama_runner qnn_llama_chat_ids)
  install(TARGETS qnn_llama_chat_ids RUNTIME DESTINATION bin)
endif()

# A device has all files in one folder. In the wheel the prefix is site-packages/llm/_native.
set_target_properties(qnn_llama_runner PROPERTIES INSTALL_RPATH "$ORIGIN;$ORIGIN/../lib")
set_target_properties(qnn_llama PROPERTIES INSTALL_RPATH "$ORIGIN;$ORIGIN/../../../executorch/lib")
install(TARGETS qnn_llama_runner RUNTIME DESTINATION bin)
install(TARGETS qnn_llama EXPORT qnn_llama LIBRARY DESTINATION lib ARCHIVE DESTINATION lib RUNTIME DESTINATION bin)
install(FILES include/qnn_llama.h DESTINATION include)
install(EXPORT qnn_llama NAMESPACE qnn_llama:: FILE qnn_llama-config.cmake
        DESTINATION lib/cmake/qnn_llama)
