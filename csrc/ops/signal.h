#pragma once

#include "graph/infer.h"

// The axis and the length of a DFT's transform, and the length of an STFT's frames. Each is unknown
// where the inputs do not tell; in a shape plan they always do.
tv_dim tv_dft_axis(const tv_infer *infer);
tv_dim tv_dft_length(const tv_infer *infer, int axis);
tv_dim tv_stft_frame_length(const tv_infer *infer);
