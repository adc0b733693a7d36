# The ExecuTorch plugin. It is built if CMake finds ExecuTorch's package.

find_package(executorch 1.6 CONFIG QUIET)
file(GLOB sources CONFIGURE_DEPENDS hosts/executorch/*.cpp)
if(NOT executorch_FOUND OR NOT sources)
  message(STATUS "Leaving out the ExecuTorch plugin: set executorch_DIR to build it")
  return()
endif()

add_library(lanewise_executorch_objects OBJECT ${sources})
target_link_libraries(lanewise_executorch_objects PRIVATE lanewise_settings)
target_include_directories(lanewise_executorch_objects SYSTEM PRIVATE ${EXECUTORCH_INCLUDE_DIRS})
target_compile_definitions(lanewise_executorch_objects PRIVATE ${EXECUTORCH_COMPILE_DEFINITIONS}
  LW_EXECUTORCH_VERSION="${executorch_VERSION}")

# The libraries go by path, as ExecuTorch's targets would record this machine's folders in the plugin.
set(prefix "${EXECUTORCH_RUNTIME_LIBRARY_DIR}/libexecutorch")
add_library(lanewise_executorch SHARED $<TARGET_OBJECTS:lanewise_executorch_objects>)
target_link_libraries(lanewise_executorch PRIVATE lanewise
  "${prefix}${CMAKE_SHARED_LIBRARY_SUFFIX}" "${prefix}_threadpool${CMAKE_SHARED_LIBRARY_SUFFIX}")
lw_export_only_public_names(lanewise_executorch)
