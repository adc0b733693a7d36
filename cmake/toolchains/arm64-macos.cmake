# Builds for Apple Silicon from any machine, with the Zig that `make macos` installs.
set(CMAKE_SYSTEM_NAME Darwin)
set(CMAKE_SYSTEM_PROCESSOR arm64)
set(CMAKE_C_COMPILER "${CMAKE_CURRENT_LIST_DIR}/zig" cc)
set(CMAKE_CXX_COMPILER "${CMAKE_CURRENT_LIST_DIR}/zig" c++)
set(CMAKE_ASM_COMPILER "${CMAKE_CURRENT_LIST_DIR}/zig" cc)
set(CMAKE_AR "${CMAKE_CURRENT_LIST_DIR}/zig" CACHE FILEPATH "")
# Zig's archiver writes the index, and nothing is installed from this build.
set(CMAKE_RANLIB true CACHE STRING "")
set(CMAKE_INSTALL_NAME_TOOL true CACHE STRING "")
