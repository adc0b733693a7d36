# The ONNX Runtime plugin. It needs only the host's headers: the host hands it every function.
lw_fetch(onnxruntime)
add_library(lw::onnxruntime INTERFACE IMPORTED)
target_include_directories(lw::onnxruntime INTERFACE
  "${LW_SOURCE_onnxruntime}/include/onnxruntime/core/session")

file(GLOB_RECURSE sources CONFIGURE_DEPENDS hosts/onnxruntime/*.c)
add_library(lanewise_onnxruntime SHARED ${sources})
target_link_libraries(lanewise_onnxruntime PRIVATE lanewise lanewise_settings lw::onnxruntime)
lw_export_only_public_names(lanewise_onnxruntime hosts/onnxruntime/exports.map)
set_target_properties(lanewise_onnxruntime PROPERTIES
  INSTALL_RPATH $<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>)
# The host unloads a plugin, but the core's fork handler and self-check belong to the process.
target_link_options(lanewise_onnxruntime PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:-z,nodelete>)

# tests/python/test_onnxruntime.py runs it.
if(LANEWISE_TESTS)
  add_executable(onnxruntime_host tests/onnxruntime/host.c)
  target_link_libraries(onnxruntime_host PRIVATE lw::onnxruntime ${CMAKE_DL_LIBS})
endif()
