"""What changes the whole process: torch.optim, DeepSpeed's ops and the allocator."""
