#include <cudnn.h>
#include <nccl.h>

int compiled_cudnn(void) { return CUDNN_VERSION; }
int compiled_nccl(void) { return NCCL_VERSION_CODE; }
int loaded_cudnn(void) { return cudnnGetVersion(); }
int loaded_nccl(void) {
    int version;
    ncclGetVersion(&version);
    return version;
}
