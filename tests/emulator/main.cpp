// The entry point of an emulated kernel. KERNEL_FILE and KERNEL_NAME say which.
#include <standard.h>

#include "ptx.cuh"
#include KERNEL_FILE

extern "C" __attribute__((visibility("default"))) const char* emulate(const char* bytes, int blocks, int cluster,
                                                                      int threads, int shared_bytes, unsigned seed) {
  Params params;
  std::memcpy(&params, bytes, sizeof params);
  emulator::kernel = [&params] { KERNEL_NAME(params); };
  return emulator::run_grid(blocks, cluster, threads, shared_bytes, seed);
}
