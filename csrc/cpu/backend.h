// This folder is the CPU backend, which is always there and always the last resort. simd/ has the vectors,
// micro/ the inner loops that are compiled for each instruction set, gemm/ the matrix product, and common/
// what kernels share. Each other room has the operators of one topic, and lists them in its families.h. Start
// with movement/pad.c for a typical kernel; docs/kernels.md explains the fast ones.
#pragma once

#include "backend/backend.h"

extern const tv_backend tv_cpu_backend;
