"""What runs any kernel: the compiler, the device, cuBLASLt, the ranks' sums, the profile."""
