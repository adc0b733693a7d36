# Compiles simd/*/ukernels/ once for each instruction set of the target. Only these files are built for
# more than the baseline CPU.

# Inlined and unrolled, a kernel takes minutes to instrument or to emulate.
set(compact -Dalways_inline=unused -Og)
if(CMAKE_C_COMPILER_ID MATCHES Clang)
  list(APPEND compact -Wno-pass-failed -mllvm -pragma-unroll-threshold=1)
endif()
set(optimize $<$<NOT:$<CONFIG:Debug>>:-O3>)
if(LANEWISE_SANITIZE)
  set(optimize ${compact})
endif()
if(LANEWISE_SANITIZE MATCHES fuzzer)
  # Reporting each comparison in an inner loop would take most of the fuzzer's time.
  list(APPEND optimize -fno-sanitize-coverage=trace-cmp)
endif()

set(avx2 -mavx2 -mfma -mf16c)
if(LANEWISE_SIMDE)
  lw_fetch(simde)
  set(avx512 ${avx2} -DLW_SIMDE -isystem${LW_SOURCE_simde} -Wno-psabi ${compact})
  set(vnni ${avx512})
else()
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  set(vnni ${avx512} -mavx512vnni)
endif()

# Adds the files in `folder` to LW_KERNEL_OBJECTS, compiled with the flags that follow.
function(lw_add_kernels name folder)
  file(GLOB sources CONFIGURE_DEPENDS "${folder}/*.c")
  add_library(${name} OBJECT ${sources})
  target_link_libraries(${name} PRIVATE lanewise_settings)
  target_compile_options(${name} PRIVATE ${optimize} ${ARGN})
  set(LW_KERNEL_OBJECTS ${LW_KERNEL_OBJECTS} $<TARGET_OBJECTS:${name}> PARENT_SCOPE)
endfunction()

if(LW_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  lw_add_kernels(kernels_avx2 simd/*/ukernels -DLW_ISA_AVX2 ${avx2})
  lw_add_kernels(kernels_avx512 simd/*/ukernels -DLW_ISA_AVX512 ${avx512})
  lw_add_kernels(kernels_int8_avx2 simd/*/ukernels/int8 -DLW_ISA_AVX2 ${avx2})
  lw_add_kernels(kernels_only_avx2 simd/*/ukernels/avx2 -DLW_ISA_AVX2 ${avx2})
  lw_add_kernels(kernels_int8_vnni simd/*/ukernels/int8 -DLW_ISA_AVX512 -DLW_ISA_VNNI ${vnni})
elseif(LW_PROCESSOR MATCHES "^(aarch64|arm64)$")
  lw_add_kernels(kernels_neon simd/*/ukernels -DLW_ISA_NEON)
  lw_add_kernels(kernels_int8_neon simd/*/ukernels/int8 -DLW_ISA_NEON)
  lw_add_kernels(kernels_int8_dot simd/*/ukernels/int8 -DLW_ISA_NEON -DLW_ISA_DOT
    -march=armv8.2-a+dotprod)
endif()
lw_add_kernels(kernels_fallback fallback)
