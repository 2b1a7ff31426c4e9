"""Pretrained backbones: finding them, running them once per image, and CIFAR-100 on one."""
