# A CMake toolchain for x86-64 Windows, on any system: the clang, libc++ and MinGW headers that come with zig.
# Our kernels share C++ classes with llama.cpp, so they run only beside a build with clang's or GCC's ABI.
file(TO_CMAKE_PATH "$ENV{EDGE_SMCSD_ZIG}" zig)
if(NOT CMAKE_HOST_WIN32)
  set(CMAKE_SYSTEM_NAME Windows)
  set(CMAKE_SYSTEM_PROCESSOR AMD64)
endif()

set(CMAKE_C_COMPILER "${zig}" cc -target x86_64-windows-gnu)
set(CMAKE_CXX_COMPILER "${zig}" c++ -target x86_64-windows-gnu)
set(CMAKE_ASM_COMPILER ${CMAKE_C_COMPILER})
set(CMAKE_RC_COMPILER "${zig}")  # CMake insists on one, though there is no resource to compile
foreach(language C CXX)
  set(CMAKE_${language}_FLAGS_INIT "-g0 -fno-sanitize=undefined")  # zig would add both to code that is not optimized
  set(CMAKE_${language}_ARCHIVE_CREATE "\"${zig}\" ar qc <TARGET> <OBJECTS>")
  set(CMAKE_${language}_ARCHIVE_FINISH "\"${zig}\" ranlib <TARGET>")
endforeach()
foreach(kind SHARED MODULE)
  set(CMAKE_${kind}_LINKER_FLAGS_INIT "\"${CMAKE_CURRENT_LIST_DIR}/unexported.s\"")
endforeach()
