# Builds for Apple Silicon from any machine, with the Zig that `make macos` installs.
set(CMAKE_SYSTEM_NAME Darwin)
set(CMAKE_SYSTEM_PROCESSOR arm64)
set(CMAKE_C_COMPILER "${CMAKE_CURRENT_LIST_DIR}/zig" cc)
set(CMAKE_CXX_COMPILER "${CMAKE_CURRENT_LIST_DIR}/zig" c++)
set(CMAKE_ASM_COMPILER "${CMAKE_CURRENT_LIST_DIR}/zig" cc)
set(CMAKE_AR "${CMAKE_CURRENT_LIST_DIR}/zig" CACHE FILEPATH "")
# Zig's archiver writes the index.
set(CMAKE_RANLIB true CACHE STRING "")
# With nothing to change on installing, Apple's install_name_tool is not needed.
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
set(CMAKE_BUILD_WITH_INSTALL_NAME_DIR ON)
set(CMAKE_INSTALL_NAME_TOOL false CACHE STRING "")
