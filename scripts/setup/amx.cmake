# Read at the start of ggml's CMake project, in every llama.cpp that we build. amx.h gives the reason.
set(EDGE_SMCSD_AMX_HEADER "${CMAKE_CURRENT_LIST_DIR}/amx.h")

function(edge_smcsd_mend_amx)
  if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    return()
  endif()
  set(sources "${PROJECT_SOURCE_DIR}/src")
  set(kernels "${sources}/ggml-cpu/amx/mmq.cpp")
  if(NOT EXISTS "${kernels}")
    message(FATAL_ERROR "llama.cpp has moved ${kernels}; tell scripts/setup/amx.cmake where its AMX kernels are")
  endif()
  set_source_files_properties("${kernels}" DIRECTORY "${sources}"
    PROPERTIES COMPILE_OPTIONS "-include;${EDGE_SMCSD_AMX_HEADER}")
endfunction()
cmake_language(DEFER CALL edge_smcsd_mend_amx)
