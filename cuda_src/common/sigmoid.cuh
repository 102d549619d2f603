// The logistic function, for gates.
#pragma once
#include "common/threads.cuh"

DEVICE float sigmoid(float x) { return __fdividef(1, 1 + fast_exp2(-LOG2_E * x)); }
