# Linked into each DLL that windows.cmake builds. The linker exports all that a DLL holds, but for the C runtime's
# start-up code, which it knows by a name that zig does not give it. Two DLLs would then clash over these.
.section .drectve,"yni"
.ascii " -exclude-symbols:atexit,_CRT_INIT,__mingw_module_is_dll"
