"""The kernel that reduces and maps a tensor per channel."""
