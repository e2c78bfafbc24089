# The library ckptfs-cuda: the runtime's table over CUDA. nvcc is run directly, since enabling CUDA as a language
# would link every program as C++.
get_filename_component(core ${CMAKE_CURRENT_LIST_DIR} DIRECTORY)

# Later GPUs compile the PTX when they first start. Only fmaf may fuse, as on the CPU.
set(cuda_options -O3 -std=c++20 --fmad=false
    -gencode=arch=compute_75,code=sm_75 -gencode=arch=compute_80,code=sm_80
    -gencode=arch=compute_90,code=sm_90 -gencode=arch=compute_90,code=compute_90
    -Xcompiler=-fPIC,-fno-exceptions,-fno-threadsafe-statics,-Wall,-Wextra)
if(CKPTFS_WERROR)
    list(APPEND cuda_options -Werror=all-warnings)
endif()
set(cuda_inputs gpu/cuda.cu gpu/kernel.h gpu/op.h gpu/runtime.h engine/element.h engine/tile_sums.h base/dtype.h
    base/limits.h)
list(TRANSFORM cuda_inputs PREPEND ${core}/)
add_custom_command(OUTPUT cuda.o DEPENDS ${cuda_inputs} VERBATIM
    COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} ${cuda_options} -I${core} -c ${core}/gpu/cuda.cu -o cuda.o)

add_library(ckptfs-cuda STATIC ${CMAKE_CURRENT_BINARY_DIR}/cuda.o)
set_target_properties(ckptfs-cuda PROPERTIES LINKER_LANGUAGE C)
target_link_libraries(ckptfs-cuda INTERFACE ${CUDA_cudart_static_LIBRARY} Threads::Threads ${CMAKE_DL_LIBS} rt)
