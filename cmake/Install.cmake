# The static library, and what `cmake --install` and a wheel hold.

# The archive is one object in which only the public names are global, so that it links beside
# another XNNPACK. Apple's linker makes hidden names local by itself.
set(merged "${PROJECT_BINARY_DIR}/lanewise.o")
get_target_property(archives lw::xnnpack INTERFACE_LINK_LIBRARIES)
if(APPLE)
  set(localize -arch ${LW_PROCESSOR})
else()
  set(localize -Wl,--force-group-allocation COMMAND "${CMAKE_OBJCOPY}" --localize-hidden "${merged}")
endif()
separate_arguments(compiler_arguments UNIX_COMMAND "${CMAKE_C_COMPILER_ARG1}")
add_custom_command(OUTPUT "${merged}"
  COMMAND "${CMAKE_C_COMPILER}" ${compiler_arguments} -r -nostdlib -o "${merged}" ${LW_OBJECTS}
    ${archives} ${localize}
  DEPENDS lanewise COMMAND_EXPAND_LISTS VERBATIM)
add_library(lanewise_static STATIC "${merged}")
set_target_properties(lanewise_static PROPERTIES OUTPUT_NAME lanewise LINKER_LANGUAGE C)

if(SKBUILD)
  set(CMAKE_INSTALL_LIBDIR lib)
endif()
include(GNUInstallDirs)
set(libraries lanewise lanewise_static lanewise_onnxruntime)
if(TARGET lanewise_executorch)
  list(APPEND libraries lanewise_executorch lanewise_executorch_static)
endif()
if(SKBUILD_STATE STREQUAL editable)
  install(TARGETS ${libraries} DESTINATION "${PROJECT_SOURCE_DIR}/python/lanewise/lib")
  return()
endif()
install(TARGETS ${libraries})
install(DIRECTORY include/ TYPE INCLUDE)

foreach(name xnnpack cpuinfo pthreadpool fxdiv xxhash onnxruntime)
  install(FILES "${LW_SOURCE_${name}}/LICENSE" RENAME ${name}.txt
    DESTINATION "${CMAKE_INSTALL_DATADIR}/licenses/lanewise")
endforeach()

include(CMakePackageConfigHelpers)
set(LW_STATIC_BY_DEFAULT OFF)
if(DEFINED BUILD_SHARED_LIBS AND NOT BUILD_SHARED_LIBS)
  set(LW_STATIC_BY_DEFAULT ON)
endif()
set(destination "${CMAKE_INSTALL_LIBDIR}/cmake/Lanewise")
configure_package_config_file(cmake/LanewiseConfig.cmake.in LanewiseConfig.cmake
  INSTALL_DESTINATION "${destination}" PATH_VARS CMAKE_INSTALL_LIBDIR CMAKE_INSTALL_INCLUDEDIR)
write_basic_package_version_file(LanewiseConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES "${PROJECT_BINARY_DIR}/LanewiseConfig.cmake"
  "${PROJECT_BINARY_DIR}/LanewiseConfigVersion.cmake" DESTINATION "${destination}")
