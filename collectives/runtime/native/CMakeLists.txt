set(kernel ${CMAKE_SOURCE_DIR}/${KERNEL})
nanobind_add_module(_collectives_replay NOMINSIZE
  module.cpp values.cpp lists.cpp ranks.cpp messages.cpp recorder.cpp operation.cpp
  ${kernel}/transfer.cpp ${kernel}/threads.cpp ${kernel}/variants.cpp)
target_include_directories(_collectives_replay PRIVATE ${kernel} ${Python_NumPy_INCLUDE_DIRS})
target_link_libraries(_collectives_replay PRIVATE Threads::Threads)
foreach(variant baseline avx2 avx512)
  if(TARGET loops_${variant})
    target_link_libraries(_collectives_replay PRIVATE loops_${variant})
  endif()
endforeach()
install(TARGETS _collectives_replay LIBRARY DESTINATION .)
