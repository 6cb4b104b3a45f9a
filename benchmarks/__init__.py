"""Speed, memory and accuracy measurements. docs/performance.md gives the method and the figures."""
