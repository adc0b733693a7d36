"""What the front ends that start from PyTorch share: programs, regions and calls."""
