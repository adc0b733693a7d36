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
  if(APPLE)
    # It needs the GNU linker's --wrap.
    list(FILTER tests EXCLUDE REGEX "stored/test_faults\\.c$")
  endif()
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

# Unlike the installed archive, these two show every symbol.
add_library(lanewise_kernels STATIC ${LW_KERNEL_OBJECTS} graph/error.c)
target_link_libraries(lanewise_kernels PUBLIC lanewise_settings lw::cpuinfo)
target_compile_definitions(lanewise_kernels INTERFACE $<$<BOOL:${LANEWISE_SIMDE}>:LW_SIMDE>)
add_library(lanewise_internal STATIC ${LW_OBJECTS})
target_link_libraries(lanewise_internal PUBLIC lw::xnnpack lw::xxhash lanewise_settings)

lw_add_tests(kernels lanewise_kernels)
lw_add_tests(core lanewise_internal)

file(GLOB sources CONFIGURE_DEPENDS tests/fuzz/*.c tests/fuzz/judge/*.c)
list(FILTER sources EXCLUDE REGEX "/(differ|fuzzer|seed)\\.c$")
add_library(fuzz_helpers STATIC ${sources})
target_link_libraries(fuzz_helpers PUBLIC lanewise_internal)
if(LANEWISE_SANITIZE MATCHES address)
  # By the ASAN_OPTIONS that the Makefile sets.
  target_compile_definitions(fuzz_helpers PRIVATE ALLOCATIONS_ARE_CAPPED)
endif()
lw_add_tests(stored fuzz_helpers kernels_helpers)
# An emulator or a sanitizer is many times slower.
target_compile_definitions(stored_answers PRIVATE
  SEEDS=$<IF:$<OR:$<BOOL:${CMAKE_CROSSCOMPILING}>,$<BOOL:${LANEWISE_SANITIZE}>>,400,40000>)
if(TARGET stored_faults)
  foreach(function malloc calloc realloc posix_memalign aligned_alloc free pthread_create)
    target_link_options(stored_faults PRIVATE LINKER:--wrap=${function})
  endforeach()
endif()

if(LANEWISE_SANITIZE MATCHES fuzzer)
  foreach(kind stored recipe)
    add_executable(fuzz_${kind} tests/fuzz/fuzzer.c)
    target_link_libraries(fuzz_${kind} PRIVATE fuzz_helpers -fsanitize=fuzzer)
  endforeach()
  target_compile_options(fuzz_helpers PRIVATE -fno-sanitize=fuzzer-no-link)
  target_compile_definitions(fuzz_recipe PRIVATE FUZZ_RECIPES)
endif()
add_executable(fuzz_seed EXCLUDE_FROM_ALL tests/fuzz/seed.c)
target_link_libraries(fuzz_seed PRIVATE fuzz_helpers)
add_executable(fuzz_answers tests/fuzz/differ.c)
target_link_libraries(fuzz_answers PRIVATE fuzz_helpers)

if(LANEWISE_SANITIZE MATCHES thread)
  target_compile_definitions(stored_threads PRIVATE THREAD_SANITIZER)
endif()

file(GLOB sources CONFIGURE_DEPENDS benchmarks/kernels/*.c)
add_executable(bench_kernels EXCLUDE_FROM_ALL ${sources})
target_link_libraries(bench_kernels PRIVATE lanewise_internal)
