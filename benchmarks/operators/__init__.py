"""Times every op at a realistic size beside eager PyTorch."""
