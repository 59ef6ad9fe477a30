"""A call's way to its kernel: checks, `torch.library` operations, chunks and the dispatcher."""
