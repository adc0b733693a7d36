# Builds the pinned dependencies into the per-user cache, where every build tree finds them again.
include_guard()
include("${CMAKE_CURRENT_LIST_DIR}/Fetch.cmake")

set(LANEWISE_XNNPACK_PREFIX "" CACHE PATH
  "Where another compiler's build of third_party/ is installed, to use in place of building it")

# Builds the CMake project in `source` with this build's toolchain and the arguments that follow,
# unless the cache has it. Any further files that the result depends on follow DEPENDS.
# Sets LW_PREFIX_<name> to where it is installed.
function(lw_build_once name source)
  cmake_parse_arguments(LW "" "" DEPENDS ${ARGN})
  set(arguments ${LW_UNPARSED_ARGUMENTS} -DCMAKE_BUILD_TYPE=Release
    -DCMAKE_POSITION_INDEPENDENT_CODE=ON -DCMAKE_INSTALL_LIBDIR=lib)
  foreach(variable C_FLAGS CXX_FLAGS OSX_ARCHITECTURES OSX_DEPLOYMENT_TARGET OSX_SYSROOT)
    string(STRIP "${CMAKE_${variable}}" value)
    if(value)
      list(APPEND arguments "-DCMAKE_${variable}=${value}")
    endif()
  endforeach()
  set(recipe "")
  foreach(file "${source}/CMakeLists.txt" ${LW_DEPENDS})
    file(SHA256 "${file}" hash)
    file(RELATIVE_PATH path "${source}" "${file}")
    string(APPEND recipe "${path} ${hash} ")
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${file}")
  endforeach()
  set(target "${CMAKE_SYSTEM_NAME}-${LW_PROCESSOR}")
  set(compiler "${CMAKE_C_COMPILER_ID} ${CMAKE_C_COMPILER_VERSION} ${CMAKE_C_COMPILER_TARGET}")
  string(SHA256 key "${recipe} ${compiler} ${arguments}")
  string(SUBSTRING "${key}" 0 12 key)
  set(prefix "${LW_CACHE}/builds/${name}-${target}-${key}")
  set(LW_PREFIX_${name} "${prefix}" PARENT_SCOPE)

  if(NOT EXISTS "${prefix}")
    message(STATUS "Building ${name} into ${prefix}; this happens once")
  endif()
  file(LOCK "${prefix}.lock" GUARD FUNCTION)
  if(EXISTS "${prefix}")
    return()
  endif()
  set(tools C_COMPILER CXX_COMPILER)
  if(CMAKE_TOOLCHAIN_FILE)
    set(tools TOOLCHAIN_FILE)
  endif()
  foreach(variable MAKE_PROGRAM ${tools})
    list(APPEND arguments "-DCMAKE_${variable}=${CMAKE_${variable}}")
  endforeach()
  set(work "${prefix}.partial")
  file(REMOVE_RECURSE "${work}")
  cmake_host_system_information(RESULT cores QUERY NUMBER_OF_LOGICAL_CORES)
  execute_process(COMMAND "${CMAKE_COMMAND}" -S "${source}" -B "${work}" -G "${CMAKE_GENERATOR}"
    ${arguments} RESULT_VARIABLE failed OUTPUT_VARIABLE log ERROR_VARIABLE log)
  if(failed)
    message(FATAL_ERROR "Configuring ${name} failed:\n${log}")
  endif()
  execute_process(COMMAND "${CMAKE_COMMAND}" --build "${work}" --parallel ${cores}
    COMMAND_ERROR_IS_FATAL ANY)
  execute_process(COMMAND "${CMAKE_COMMAND}" -E env --unset=DESTDIR
    "${CMAKE_COMMAND}" --install "${work}" --prefix "${work}/prefix"
    OUTPUT_QUIET COMMAND_ERROR_IS_FATAL ANY)
  file(RENAME "${work}/prefix" "${prefix}")
  file(REMOVE_RECURSE "${work}")
endfunction()

# Makes the target lw::<name> of the named archives under `prefix`.
function(lw_import name prefix)
  list(TRANSFORM ARGN REPLACE "(.+)" "${prefix}/lib/lib\\1.a" OUTPUT_VARIABLE archives)
  add_library(lw::${name} INTERFACE IMPORTED GLOBAL)
  target_include_directories(lw::${name} INTERFACE "${prefix}/include")
  target_link_libraries(lw::${name} INTERFACE ${archives})
endfunction()

foreach(name xnnpack cpuinfo pthreadpool fxdiv xxhash)
  lw_fetch(${name})
endforeach()

if(LANEWISE_XNNPACK_PREFIX)
  set(LW_PREFIX_xnnpack "${LANEWISE_XNNPACK_PREFIX}")
else()
  # The pins count through the sources' paths, so that another library's pin does not.
  file(GLOB_RECURSE files CONFIGURE_DEPENDS third_party/*.cmake third_party/*.patch)
  list(FILTER files EXCLUDE REGEX "/pins\.cmake$")
  lw_build_once(xnnpack "${PROJECT_SOURCE_DIR}/third_party"
    "-DXNNPACK_SOURCE_DIR=${LW_SOURCE_xnnpack}" "-DCPUINFO_SOURCE_DIR=${LW_SOURCE_cpuinfo}"
    "-DPTHREADPOOL_SOURCE_DIR=${LW_SOURCE_pthreadpool}" "-DFXDIV_SOURCE_DIR=${LW_SOURCE_fxdiv}"
    DEPENDS ${files})
endif()

set(LW_XNNPACK_IN_USE "${LW_PREFIX_xnnpack}" CACHE INTERNAL "For another compiler's tree to share")

find_package(Threads REQUIRED)
lw_import(cpuinfo "${LW_PREFIX_xnnpack}" cpuinfo)
lw_import(xnnpack "${LW_PREFIX_xnnpack}" XNNPACK microkernels-prod cpuinfo)

add_library(lw::xxhash INTERFACE IMPORTED)
target_include_directories(lw::xxhash INTERFACE "${LW_SOURCE_xxhash}")
