"""ImageNet32 as 100 tasks of ten classes, on a frozen convolutional trunk."""
