cmake_minimum_required(VERSION 3.28)
project(LanewiseExecutorchExample CXX)

# Configure with -DLanewise_USE_STATIC_LIBS=ON for the static libraries.
find_package(Lanewise REQUIRED COMPONENTS executorch)

# The stock backend is optional. It is here to show that one program can hold both.
add_executable(run_pte run_pte.cpp)
target_link_libraries(run_pte PRIVATE Lanewise::executorch executorch::backend_xnnpack)
