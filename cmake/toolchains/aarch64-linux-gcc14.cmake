# The cross compiler that `make test-gcc14` installs, with its own C library.
include("${CMAKE_CURRENT_LIST_DIR}/aarch64-linux.cmake")
get_filename_component(root "${CMAKE_CURRENT_LIST_DIR}/../../build/gcc14" ABSOLUTE)
set(CMAKE_C_COMPILER "${root}/bin/aarch64-conda-linux-gnu-gcc")
set(CMAKE_CXX_COMPILER "${root}/bin/aarch64-conda-linux-gnu-g++")
set(CMAKE_CROSSCOMPILING_EMULATOR qemu-aarch64 -L "${root}/aarch64-conda-linux-gnu/sysroot")
