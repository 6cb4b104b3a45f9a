"""The ops of backward passes, for models that take gradients."""
