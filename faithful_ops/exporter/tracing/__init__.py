"""What changes while torch.export traces the model's Python code."""
