# Defines qnn_llama_executorch: ExecuTorch's runtime, QNN delegate and CPU kernels, from its wheel
# or from an installed source build, whose targets have other names.

if(NOT CMAKE_CROSSCOMPILING AND NOT executorch_DIR)
  find_package(Python COMPONENTS Interpreter QUIET)
  if(Python_FOUND)
    execute_process(
      COMMAND "${Python_EXECUTABLE}" -c
              "import importlib.util as u; print(u.find_spec('executorch').submodule_search_locations[0])"
      OUTPUT_VARIABLE wheel
      OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  endif()
endif()

find_package(executorch CONFIG QUIET HINTS ${EXECUTORCH_ROOT} ${wheel} NO_CMAKE_FIND_ROOT_PATH)
if(NOT executorch_FOUND)
  message(FATAL_ERROR
    "ExecuTorch was not found. On x86-64, `pip install executorch==1.5.1` in the Python that CMake "
    "finds. For a device, build and install ExecuTorch with its QNN delegate, and set "
    "EXECUTORCH_ROOT to where it is installed (now '${EXECUTORCH_ROOT}').")
endif()

add_library(qnn_llama_executorch INTERFACE)

# Links the first of the named targets that exists.
function(qnn_llama_require piece build_option)
  foreach(target IN LISTS ARGN)
    if(TARGET ${target})
      target_link_libraries(qnn_llama_executorch INTERFACE ${target})
      return()
    endif()
  endforeach()
  list(JOIN ARGN " or " names)
  message(FATAL_ERROR
    "The ExecuTorch in ${executorch_DIR} lacks ${piece} (target ${names}). "
    "Build and install it with -D${build_option}=ON.")
endfunction()

qnn_llama_require("the runtime" EXECUTORCH_BUILD_PORTABLE_OPS executorch::runtime executorch)
qnn_llama_require("the QNN delegate" EXECUTORCH_BUILD_QNN
                  executorch::backend_qnn qnn_executorch_backend)
qnn_llama_require("CPU kernels" EXECUTORCH_BUILD_KERNELS_OPTIMIZED
                  executorch::kernels_optimized optimized_native_cpu_ops_lib portable_ops_lib)
qnn_llama_require("the quantized kernels" EXECUTORCH_BUILD_KERNELS_QUANTIZED
                  executorch::kernels_quantized quantized_ops_lib)

# The wheel's targets put the folder where they were found on the run path. Under pip that is a
# temporary one, which anyone could later create and fill.
foreach(name runtime threadpool backend_qnn kernels_optimized kernels_quantized)
  if(SKBUILD AND TARGET executorch::${name})
    get_target_property(options executorch::${name} INTERFACE_LINK_OPTIONS)
    list(FILTER options EXCLUDE REGEX "^LINKER:-rpath,")
    set_target_properties(executorch::${name} PROPERTIES INTERFACE_LINK_OPTIONS "${options}")
  endif()
endforeach()
