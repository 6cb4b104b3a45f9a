"""What tracing assumes about dynamic sizes, and which of those assumptions the file must check. See docs/sizes.md."""
