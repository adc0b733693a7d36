# The ExecuTorch plugin. It is built if CMake finds ExecuTorch's package.

# A wheel always carries the plugin, because pip does not tell a build which extras were asked for.
find_package(executorch ${LW_EXECUTORCH_SERIES} CONFIG QUIET)
if(SKBUILD AND NOT executorch_FOUND)
  lw_fetch(executorch)
  set(executorch_DIR "${LW_SOURCE_executorch}/share/cmake" CACHE PATH "" FORCE)
  find_package(executorch ${LW_EXECUTORCH_SERIES} CONFIG QUIET)
endif()
if(NOT EXECUTORCH_INCLUDE_DIRS)
  message(STATUS "Leaving out the ExecuTorch plugin: set executorch_DIR to build it")
  return()
endif()

file(GLOB sources CONFIGURE_DEPENDS hosts/executorch/*.cpp)
add_library(executorch_plugin OBJECT ${sources})
target_link_libraries(executorch_plugin PRIVATE lanewise_settings)
target_include_directories(executorch_plugin SYSTEM PRIVATE ${EXECUTORCH_INCLUDE_DIRS})
target_compile_definitions(executorch_plugin PRIVATE ${EXECUTORCH_COMPILE_DEFINITIONS})
if(NOT executorch_FOUND)
  message(STATUS "ExecuTorch has no runtime for this platform: the plugin is compiled, not linked")
  return()
endif()

# The libraries go by path: ExecuTorch's targets would record this machine's folders in the plugin.
set(prefix "${EXECUTORCH_RUNTIME_LIBRARY_DIR}/libexecutorch")
file(GLOB runtime "${prefix}.*" "${prefix}_threadpool.*")
add_library(lanewise_executorch SHARED $<TARGET_OBJECTS:executorch_plugin>)
target_link_libraries(lanewise_executorch PRIVATE lanewise ${runtime})
lw_export_only_public_names(lanewise_executorch)
# ExecuTorch cannot forget a backend, so the plugin stays loaded.
target_link_options(lanewise_executorch PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:-z,nodelete>)
set(origin $<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>)
set_target_properties(lanewise_executorch PROPERTIES
  INSTALL_RPATH "${origin};${origin}/../../executorch/lib")

add_library(lanewise_executorch_static STATIC $<TARGET_OBJECTS:executorch_plugin>)
set_target_properties(lanewise_executorch_static PROPERTIES OUTPUT_NAME lanewise_executorch)
