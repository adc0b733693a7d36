cmake_minimum_required(VERSION 3.24)
project(LanewiseExamples C)

find_package(Lanewise REQUIRED)

foreach(example build_graph run_file)
  add_executable(${example} ${example}.c)
  target_link_libraries(${example} PRIVATE Lanewise::lanewise)
endforeach()
