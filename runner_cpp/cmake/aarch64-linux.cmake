# Cross-compiles for 64-bit ARM Linux. For a board's own SDK, pass its toolchain file instead.
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)

find_program(CMAKE_CXX_COMPILER aarch64-linux-gnu-g++)
if(NOT CMAKE_CXX_COMPILER)
  message(FATAL_ERROR "aarch64-linux-gnu-g++ was not found: install g++-aarch64-linux-gnu.")
endif()
if(CMAKE_CROSSCOMPILING_EMULATOR)
  find_program(QEMU qemu-aarch64)
  if(NOT QEMU)
    message(FATAL_ERROR "qemu-aarch64 was not found: install qemu-user.")
  endif()
endif()
