# The ExecuTorch plugin. It is built if CMake finds ExecuTorch's package.

file(STRINGS pyproject.toml requirement REGEX "^executorch = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+" LW_EXECUTORCH_SERIES "${requirement}")

# A wheel always carries the plugin, because pip does not tell a build which extras were asked for.
# ExecuTorch's wheel is fetched alone: as a build requirement it would bring all of PyTorch.
function(lw_fetch_executorch)
  set(folder "${LW_CACHE}/sources/executorch-${LW_EXECUTORCH_SERIES}-${LW_PROCESSOR}")
  file(LOCK "${LW_CACHE}/sources/lock" GUARD FUNCTION)
  if(NOT EXISTS "${folder}")
    message(STATUS "Fetching ExecuTorch's headers and runtime")
    set(staging "${folder}.partial")
    file(REMOVE_RECURSE "${staging}")
    execute_process(COMMAND "${Python_EXECUTABLE}" -m pip download --no-deps --only-binary=:all:
      --dest "${staging}" "executorch==${LW_EXECUTORCH_SERIES}.*")
    file(GLOB wheel "${staging}/*.whl")
    if(NOT wheel)
      return()
    endif()
    file(ARCHIVE_EXTRACT INPUT "${wheel}" DESTINATION "${staging}"
      PATTERNS executorch/include executorch/lib executorch/share)
    file(RENAME "${staging}/executorch" "${folder}")
    file(REMOVE_RECURSE "${staging}")
  endif()
  set(executorch_DIR "${folder}/share/cmake" CACHE PATH "" FORCE)
endfunction()

find_package(executorch ${LW_EXECUTORCH_SERIES} CONFIG QUIET)
if(SKBUILD AND NOT executorch_FOUND)
  lw_fetch_executorch()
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
