// Provides `ProcessPrng`, which Rust's standard library imports and Wine 8 does not implement.
#include <windows.h>

#include <ntsecapi.h>

__declspec(dllexport) BOOL WINAPI ProcessPrng(BYTE *data, SIZE_T len) { return RtlGenRandom(data, (ULONG)len); }
