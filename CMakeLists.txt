cmake_minimum_required(VERSION 3.18)
project(collectives LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module NumPy)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

set(KERNEL collectives/engines/host/kernel)
nanobind_add_module(_collectives_kernel NOMINSIZE
  ${KERNEL}/module.cpp ${KERNEL}/transfer.cpp ${KERNEL}/threads.cpp ${KERNEL}/variants.cpp)
target_link_libraries(_collectives_kernel PRIVATE Threads::Threads)

# The inner loops are compiled once for each instruction set, and chosen at run time.
# A fused multiply-add would change the bits of a weighted mean.
function(add_variant name)
  add_library(loops_${name} OBJECT ${KERNEL}/loops.cpp)
  target_compile_definitions(loops_${name} PRIVATE VARIANT=${name})
  target_compile_options(loops_${name} PRIVATE -O3 -ffp-contract=off -Wall -Wextra ${ARGN})
  target_link_libraries(_collectives_kernel PRIVATE loops_${name})
endfunction()

add_variant(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_variant(avx2 -mavx2 -mf16c)
  add_variant(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl)
endif()

install(TARGETS _collectives_kernel LIBRARY DESTINATION .)

add_subdirectory(collectives/transports/shm/native)
add_subdirectory(collectives/layers/native)
add_subdirectory(collectives/runtime/native)
