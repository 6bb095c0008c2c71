# Waiting on shared memory needs futexes. Elsewhere, the shm transport says that it is unavailable.
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  nanobind_add_module(_collectives_shm NOMINSIZE module.cpp)
  target_include_directories(_collectives_shm PRIVATE ${CMAKE_SOURCE_DIR}/${KERNEL})
  install(TARGETS _collectives_shm LIBRARY DESTINATION .)
endif()
