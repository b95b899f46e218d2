# Read at the start of llama-cpp-python's own CMake project. It adds one function, and halves the time to compile.
set(EDGE_SMCSD_ACCOUNTING "${CMAKE_CURRENT_LIST_DIR}/accounting.cpp")

function(edge_smcsd_add_accounting)
  target_sources(llama PRIVATE "${EDGE_SMCSD_ACCOUNTING}")
endfunction()
cmake_language(DEFER CALL edge_smcsd_add_accounting)

# A plain variable hides the cached one that the binding forces on. We use nothing of common/.
set(LLAMA_BUILD_COMMON OFF)

function(edge_smcsd_quicken)
  if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
    return()
  endif()
  set(llama_cpp "${CMAKE_SOURCE_DIR}/vendor/llama.cpp")
  # Most of libllama's time goes on reading the same headers. It does no arithmetic, so only its loops over cells,
  # rows and tokens need more than -O1.
  target_precompile_headers(llama PRIVATE
    <algorithm> <array> <filesystem> <functional> <map> <memory> <random> <regex> <set> <sstream> <string> <thread>
    <unordered_map> <unordered_set> <vector> "${llama_cpp}/src/llama-model.h" "${llama_cpp}/src/llama-kv-cells.h")
  target_compile_options(llama PRIVATE -O1)
  set(loops llama-batch llama-grammar llama-kv-cache llama-memory-recurrent llama-vocab unicode)
  list(TRANSFORM loops REPLACE ".+" "${llama_cpp}/src/\\0.cpp")
  # GCC 12 crashes on a header that was precompiled at another level.
  set_source_files_properties(${loops} TARGET_DIRECTORY llama PROPERTIES COMPILE_OPTIONS -O2 SKIP_PRECOMPILE_HEADERS ON)
  set_source_files_properties("${llama_cpp}/ggml/src/ggml-backend-meta.cpp" "${llama_cpp}/ggml/src/ggml-opt.cpp"
    TARGET_DIRECTORY ggml-base PROPERTIES COMPILE_OPTIONS -O1)
  # libmtmd lays out graphs, which ggml computes. Only its loops over pixels and samples are worth optimizing.
  target_precompile_headers(mtmd PRIVATE
    <algorithm> <array> <cmath> <fstream> <functional> <map> <memory> <random> <set> <sstream> <string> <thread>
    <unordered_map> <unordered_set> <vector>)
  target_compile_options(mtmd PRIVATE -O0)
  set_target_properties(mtmd PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
  set_source_files_properties("${llama_cpp}/tools/mtmd/mtmd-image.cpp" "${llama_cpp}/tools/mtmd/mtmd-audio.cpp"
    TARGET_DIRECTORY mtmd PROPERTIES COMPILE_OPTIONS -O1 SKIP_PRECOMPILE_HEADERS ON)
  if(TARGET ggml-rpc)
    target_compile_options(ggml-rpc PRIVATE -O1)
  endif()
endfunction()
cmake_language(DEFER CALL edge_smcsd_quicken)
