"""Running XNNPACK files on ExecuTorch's aarch64 build, on a Cortex-A76 that qemu emulates."""
