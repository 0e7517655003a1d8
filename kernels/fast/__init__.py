"""The fast path: in bf16, fused kernels take the place of the unfused step."""
