cmake_minimum_required(VERSION 3.20)

# Machine code for Hopper, and PTX for every other GPU from Turing on.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 75-virtual 90-real)
endif()
project(warpring_example LANGUAGES CXX CUDA)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_STANDARD_REQUIRED ON)

get_filename_component(checkout ../.. ABSOLUTE)
set(WARPRING_LIBRARY "${checkout}/target/release/libwarpring.so" CACHE FILEPATH "libwarpring.so or libwarpring.a")
if(NOT EXISTS "${WARPRING_LIBRARY}")
  message(FATAL_ERROR "${WARPRING_LIBRARY} is missing. Run `cargo build --release -p warpring-c`, "
                      "or pass -DWARPRING_LIBRARY=PATH.")
endif()

find_package(Threads REQUIRED)
add_library(warpring INTERFACE)
target_include_directories(warpring INTERFACE "${checkout}/c/include" "${checkout}/cuda")
target_link_libraries(warpring INTERFACE "${WARPRING_LIBRARY}" Threads::Threads ${CMAKE_DL_LIBS})

add_executable(transform transform.cu)
target_link_libraries(transform PRIVATE warpring)

# The library's own test of the calls that need a GPU.
add_executable(gpu_test EXCLUDE_FROM_ALL ../tests/gpu.cu)
target_link_libraries(gpu_test PRIVATE warpring)
