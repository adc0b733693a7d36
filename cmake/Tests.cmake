# The C tests, which ctest runs, and the kernel benchmarks.

enable_testing()
lw_fetch(cmocka)
lw_build_once(cmocka "${LW_SOURCE_cmocka}" -DBUILD_SHARED_LIBS=OFF -DWITH_EXAMPLES=OFF)
lw_import(cmocka "${LW_PREFIX_cmocka}" cmocka)

# Makes each tests/<folder>/test_<name>.c the program <folder>_<name>, and all of them the target
# <folder>_tests. Each is linked with the folder's other files and the libraries that follow.
function(lw_add_tests folder)
  file(GLOB tests CONFIGURE_DEPENDS tests/${folder}/test_*.c)
  file(GLOB helpers CONFIGURE_DEPENDS tests/${folder}/*.c)
  list(REMOVE_ITEM helpers "" ${tests})
  set(libraries ${ARGN} lw::cmocka)
  if(helpers)
    add_library(${folder}_helpers STATIC ${helpers})
    target_link_libraries(${folder}_helpers PUBLIC ${libraries})
    set(libraries ${folder}_helpers)
  endif()
  add_custom_target(${folder}_tests)
  foreach(test IN LISTS tests)
    string(REGEX REPLACE ".*/test_(.*)\\.c$" "${folder}_\\1" name "${test}")
    add_executable(${name} "${test}")
    target_link_libraries(${name} PRIVATE ${libraries})
    add_dependencies(${folder}_tests ${name})
    add_test(NAME ${name} COMMAND ${name} WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}")
    set_tests_properties(${name} PROPERTIES LABELS ${folder} TIMEOUT 900)
  endforeach()
endfunction()

if(TARGET lanewise_kernels)
  lw_add_tests(kernels lanewise_kernels)
endif()
if(TARGET lanewise_internal)
  lw_add_tests(core lanewise_internal)
endif()

file(GLOB sources CONFIGURE_DEPENDS benchmarks/kernels/*.c)
if(sources AND TARGET lanewise_kernels)
  add_executable(bench_kernels EXCLUDE_FROM_ALL ${sources})
  target_link_libraries(bench_kernels PRIVATE $<TARGET_NAME_IF_EXISTS:lanewise_internal>
    lanewise_kernels lw::xnnpack)
endif()
