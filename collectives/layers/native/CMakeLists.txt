set(KERNEL_HEADERS ${PROJECT_SOURCE_DIR}/${KERNEL})
nanobind_add_module(_collectives_norm NOMINSIZE module.cpp)
target_include_directories(_collectives_norm PRIVATE ${KERNEL_HEADERS})

# The rows are compiled for the same instruction sets as the kernel's loops, with the same flags.
foreach(name baseline avx2 avx512)
  if(TARGET loops_${name})
    add_library(norm_${name} OBJECT rows.cpp)
    target_compile_definitions(norm_${name} PRIVATE VARIANT=norm_${name})
    target_compile_options(norm_${name} PRIVATE $<TARGET_PROPERTY:loops_${name},COMPILE_OPTIONS>)
    target_include_directories(norm_${name} PRIVATE ${KERNEL_HEADERS})
    target_link_libraries(_collectives_norm PRIVATE norm_${name})
  endif()
endforeach()

install(TARGETS _collectives_norm LIBRARY DESTINATION .)
