"""Dense convolution with batch norm's work around it, in blocks that stay on their cores."""
